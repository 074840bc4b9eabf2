"""The emulator's figures in docs/performance.md: `python -m tools.emulator_speed`."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tools.compiler import compile_cuda

SIZE = 1024
SOURCE = """
extern "C" __global__ void add(const float *a, const float *b, float *c, int n) {
  int i = blockIdx.x * 256 + threadIdx.x;
  c[i] = a[i] + b[i];
}

// C = A B. A block of 256 threads makes 128 x 128 results, from slices of 16 in shared memory.
extern "C" __global__ void sgemm(const float *a, const float *b, float *c, int n) {
  __shared__ __align__(16) float left[16][128], right[16][128];
  int top = blockIdx.x / (n / 128) * 128, side = blockIdx.x % (n / 128) * 128;
  int y = threadIdx.x / 16 * 8, x = threadIdx.x % 16 * 8;
  float sums[64] = {};
  for (int start = 0; start < n; start += 16) {
    for (int k = threadIdx.x / 128, at = threadIdx.x % 128, i = 0; i < 8; i++, k += 2) {
      left[k][at] = a[(top + at) * n + start + k];
      right[k][at] = b[(start + k) * n + side + at];
    }
    __syncthreads();
    for (int k = 0; k < 16; k++)
#pragma unroll
      for (int i = 0; i < 64; i++) sums[i] += left[k][y + i / 8] * right[k][x + i % 8];
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < 64; i++) c[(top + y + i / 8) * n + side + x + i % 8] = sums[i];
}
"""


TENSOR_SOURCE = Path(__file__).with_name("tensor_speed.cu")


def seconds(work: Callable[[], object], repeats: int = 7) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "speed.cu").write_text(SOURCE)
        cubin = compile_cuda(Path(folder, "speed.cu"), "sm_80").read_bytes()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy reads it on import
    start = time.perf_counter()
    import numpy as np

    from cubinery.emulator.launch import cores
    from cubinery.emulator.machine import Checks, Machine

    machine = Machine()
    program, addresses = machine.load(cubin), [machine.allocate(4 * SIZE**2) for _ in range(3)]
    parameters = np.array([*addresses, SIZE], np.uint64).tobytes()[:28]

    def launch(kernel: str, blocks: int, checks: Checks) -> int:
        return program.launch(kernel, (blocks, 1, 1), (256, 1, 1), parameters, 0, checks).instructions

    launch("add", 1, Checks())
    print(f"first launch, with imports: {time.perf_counter() - start:.2f} s")
    print(f"later small launch: {1e6 * seconds(partial(launch, 'add', 1, Checks())):.0f} us")
    a, b, c = (machine.view(each, 4 * SIZE**2).view(np.float32).reshape(SIZE, SIZE) for each in addresses)
    a[:], b[:] = np.random.default_rng(1).integers(-8, 9, (2, SIZE, SIZE))
    for kernel, blocks, reference in (("sgemm", (SIZE // 128) ** 2, np.matmul), ("add", SIZE**2 // 256, np.add)):
        native = seconds(partial(reference, a, b))
        for name, checks in (
            ("default", Checks()),
            ("no", Checks(False)),
            ("race", Checks(True, True)),
            ("all", Checks(True, True, True)),
        ):
            count, time_taken = launch(kernel, blocks, checks), seconds(partial(launch, kernel, blocks, checks), 3)
            assert np.array_equal(c, reference(a, b))
            speed = f"{count / time_taken / 1e6:.0f} M warp-instructions/s on {cores()} cores"
            print(f"{kernel}, {name} checks: {time_taken:.3f} s, {time_taken / native:.0f}x NumPy's time, {speed}")
    tensor_cores()


def tensor_cores() -> None:
    import numpy as np

    import cubinery

    a, b = np.random.default_rng(1).integers(-8, 9, (2, SIZE, SIZE)).astype(np.float16)
    device, expected = cubinery.device("emulator", "sm_90"), a.astype(np.float32) @ b.astype(np.float32).T
    module, left, right = device.load(compile_cuda(TENSOR_SOURCE, "sm_90a")), device.upload(a), device.upload(b)
    maps = device.tensor_map(left, (128, 64), 128), device.tensor_map(right, (256, 64), 128)
    for name, arguments in (("with_hmma", (left, right)), ("with_wgmma", maps)):
        c = device.zeros((SIZE, SIZE), np.float32)
        launch = partial(
            module[name].launch, (SIZE // 128, SIZE // 256), 256, *arguments, c, SIZE, shared_bytes=49 << 10
        )
        time_taken = seconds(launch, 5)
        assert np.array_equal(c.read(), expected)
        print(f"FP16 product {name.replace('_', ' ')}, default checks: {time_taken:.3f} s")


if __name__ == "__main__":
    main()
