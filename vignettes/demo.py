"""Fit both lanes of the speed-flow data, print the summaries and save a figure as argv[1]."""

import sys
from pathlib import Path

import matplotlib.pyplot as plt

from pymode import modereg
from pymode.datasets import load_speed_flow

figure, axes = plt.subplots(1, 2, figsize=(10, 3.8), sharey=True, layout="constrained")
for lane, ax in zip((2, 3), axes, strict=True):
    result = modereg("speed ~ flow", data=load_speed_flow(lane), kernel="gaussian")
    print(f"Lane {lane}\n{result.summary()}\n")
    result.plot(ax=ax, mean=True, median=True)
    ax.set(title=f"Lane {lane}", xlabel="flow (vehicles per hour)", ylabel="speed (mph)")

output_path = Path(sys.argv[1])
output_path.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(output_path, dpi=100)
print(f"Saved {output_path}")
