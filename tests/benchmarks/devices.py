"""On a CUDA machine: what its sensors, events and profiler really do. The code's constants rest on these figures."""

import subprocess
import sys
import time

import numpy as np
import pynvml
import torch
from support.background import in_the_background


def cost_us(call, times=2000):
    call()
    start_s = time.perf_counter()
    for _ in range(times):
        call()
    return 1e6 * (time.perf_counter() - start_s) / times


def open_gpu():
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")


def instant_mw(gpu):
    return pynvml.nvmlDeviceGetFieldValues(gpu, [pynvml.NVML_FI_DEV_POWER_INSTANT])[0].value.uiVal


def multiplying():
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    return lambda: ([matrix @ matrix for _ in range(10)], torch.cuda.synchronize())


def watch(read, duration_s, interval_s):
    rows, end_s = [], time.perf_counter() + duration_s
    while (now_s := time.perf_counter()) < end_s:
        rows.append((now_s, *read()))
        time.sleep(interval_s)
    return np.array(rows, float).T


def sensors():
    gpu = open_gpu()
    print(f"torch's UUID finds {pynvml.nvmlDeviceGetName(gpu)}, driver {pynvml.nvmlSystemGetDriverVersion()}")
    readers = {
        "energy counter": lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu),
        "mean power": lambda: pynvml.nvmlDeviceGetPowerUsage(gpu),
        "instant power": lambda: instant_mw(gpu),
    }
    pcie_us = cost_us(lambda: pynvml.nvmlDeviceGetPcieThroughput(gpu, pynvml.NVML_PCIE_UTIL_TX_BYTES), 5)
    print(f"PCIe throughput: {pcie_us:.0f} µs a call")

    def agreement(state):
        for interval_s in (0.1, 0.0):
            times_s, counter_mj, mean_mw, now_mw = watch(lambda: [read() for read in readers.values()], 4, interval_s)
            watts = (np.ptp(counter_mj) / np.ptp(times_s) / 1000, mean_mw.mean() / 1000, now_mw.mean() / 1000)
            shown = ", ".join(f"{name} {power_w:.0f} W" for name, power_w in zip(readers, watts, strict=True))
            print(f"{state}, read every {np.diff(times_s).mean() * 1000:.0f} ms: {shown}")

    agreement("idle")
    with in_the_background(multiplying()):
        time.sleep(1.5)
        agreement("busy")
        for name, read in readers.items():
            times_s, values = watch(lambda read=read: [read()], 1.5, 0.001)
            tick_s = np.median(np.diff(times_s[1:][np.diff(values) != 0]))
            cpu_s = time.thread_time()
            call_us = cost_us(read, 50)
            cpu_us = 1e6 * (time.thread_time() - cpu_s) / 51
            print(f"{name}: moves every {1000 * tick_s:.0f} ms; {call_us:.0f} µs a call, {cpu_us:.0f} µs of CPU")
        clocks = [
            read(gpu, pynvml.NVML_CLOCK_SM)
            for read in (pynvml.nvmlDeviceGetClockInfo, pynvml.nvmlDeviceGetMaxClockInfo)
        ]
        limits = [pynvml.nvmlDeviceGetEnforcedPowerLimit(gpu), pynvml.nvmlDeviceGetPowerManagementDefaultLimit(gpu)]
        reasons = pynvml.nvmlDeviceGetCurrentClocksEventReasons(gpu)
        print(f"busy: clock and its maximum {clocks} MHz, limit and its default {limits} mW, reasons {reasons:#x}")


def calls():
    stream, (first, last) = torch.cuda.current_stream(), (torch.cuda.Event(enable_timing=True) for _ in range(2))
    first.record()
    costs_us = {"record on a given stream": cost_us(lambda: last.record(stream)), "record": cost_us(last.record)}
    torch.cuda.synchronize()
    others = {
        "query": last.query,
        "elapsed_time": lambda: first.elapsed_time(last),
        "current_stream": lambda: torch.cuda.current_stream(0),
        "the raw stream": lambda: torch._C._cuda_getCurrentRawStream(0),
        "is_current_stream_capturing": torch.cuda.is_current_stream_capturing,
        "memory_stats_as_nested_dict": lambda: torch.cuda.memory_stats_as_nested_dict(0),
        "memory_allocated": torch.cuda.memory_allocated,
    }
    for name, call_us in (costs_us | {name: cost_us(call) for name, call in others.items()}).items():
        print(f"{name}: {call_us:.2f} µs")


def launches():
    gpu, small = open_gpu(), torch.ones(8, device="cuda")
    pollers = {
        "nothing": (int, 0.1),
        "the counter, every 100 ms": (lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu), 0.1),
        "instant power, every 100 ms": (lambda: instant_mw(gpu), 0.1),
        "the counter, without a pause": (lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu), 0.0),
    }
    costs_us = {name: [] for name in pollers}
    for _ in range(5):
        for name, poller in pollers.items():
            with in_the_background(*poller):
                costs_us[name].append(cost_us(small.neg_, 80_000))
    for name, each_us in costs_us.items():
        print(f"a kernel launch while a thread reads {name}: {np.median(each_us):.2f} µs")


def _around_a_profiler(model):
    inputs = torch.randn(64, 256, device="cuda")

    def step():
        model.zero_grad()
        model(inputs).sum().backward()
        torch.cuda.synchronize()

    def step_us(rounds=7, steps=50):
        return np.median([cost_us(step, steps) for _ in range(rounds)])

    step_us()
    before_us = step_us()
    with torch.profiler.profile():
        during_us = step_us(1, 5)
    print(f"a step before, during and after a profiler window: {before_us:.0f}, {during_us:.0f}, {step_us():.0f} µs")


def _many_small_layers():
    return torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(24))).cuda()


def profiler():
    _around_a_profiler(_many_small_layers())


def profiler_with_cuda_graphs():
    _around_a_profiler(torch.compile(_many_small_layers(), mode="reduce-overhead"))


def oom_observer():
    torch.cuda.init()
    seen = []
    handle = torch._C._cuda_attach_out_of_memory_observer(lambda *arguments: seen.append(arguments))
    for _ in range(2):
        try:
            torch.empty(2**40, dtype=torch.uint8, device="cuda")
        except torch.cuda.OutOfMemoryError:
            continue
    detaching = [name for name in dir(torch._C) if "detach" in name and "observer" in name]
    print(f"two caught errors for 2**40 bytes gave {seen}; it returns {handle}; ways to detach: {detaching}")


PARTS = (sensors, calls, launches, profiler, profiler_with_cuda_graphs, oom_observer)


def main():
    if sys.argv[1:]:
        globals()[sys.argv[1]]()
        return
    # A process each: the profiler and the observer cannot be taken off again.
    sys.exit(max(abs(subprocess.call([sys.executable, "-m", __spec__.name, part.__name__])) for part in PARTS))


if __name__ == "__main__":
    main()
