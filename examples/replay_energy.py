"""Tests energy-aware code on a laptop, by replaying a log in place of the sensors.

python replay_energy.py
"""

from pathlib import Path

from cofcallbacks import ReplayEnergyMonitor

SAMPLES = 4096


def thriftiest_batch_size(monitor, train) -> int:
    """On a GPU, `monitor` is EnergyMonitor(log_file="energy_log.csv"), and writes the log that is replayed below."""
    joules = {}
    for batch_size in (32, 64, 128):
        monitor.begin_window(f"batch_{batch_size}")
        train(batch_size, SAMPLES)
        joules[batch_size] = monitor.end_window(f"batch_{batch_size}").total_energy
        print(f"batch size {batch_size}: {joules[batch_size] / SAMPLES:.3f} J a sample")
    return min(joules, key=joules.get)


if __name__ == "__main__":
    # The figures in this log are made up.
    replay = ReplayEnergyMonitor(log_file=Path(__file__).with_name("energy_log.csv"))
    print("thriftiest:", thriftiest_batch_size(replay, train=lambda batch_size, samples: None))
