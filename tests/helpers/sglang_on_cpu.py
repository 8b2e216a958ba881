"""Lets SGLang run on a plain CPU. Import it before SGLang, or run it as the `sglang` command.

SGLang imports its compiled kernels and torchvision even where it uses neither. Mocks stand in.
"""

import importlib.machinery
import os
import sys
import traceback
from unittest.mock import MagicMock

import numpy as np

# Without an address, SGLang looks for one on the network.
os.environ |= {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "TORCHDYNAMO_DISABLE": "1",
}
torch = importlib.import_module("torch")


class _MockFinder:
    def find_spec(self, name, *_):
        if name.partition(".")[0] not in ("sgl_kernel", "torchvision"):
            return None
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
        importer = next(file for file in files if "importlib" not in file)
        if "-packages/sglang/" not in importer:  # Other packages must find that they are missing.
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


@torch.library.custom_op(
    "sgl_kernel::murmur_hash32_cpu",
    mutates_args=(),
    schema="(Tensor a, Tensor b, Tensor c) -> Tensor",
)
def _hash(seeds, positions, columns):
    """The one kernel that does run: the noise of SGLang's own seeded draws."""
    counters = zip(seeds.tolist(), positions.tolist(), strict=True)
    streams = (np.random.default_rng([seed % 2**64, position]) for seed, position in counters)
    noise = [stream.integers(2**32, size=len(columns), dtype=np.uint32) for stream in streams]
    return torch.from_numpy(np.array(noise))


importlib.import_module("transformers.utils").is_torchvision_available()  # It remembers the answer.
sys.meta_path.append(_MockFinder())
sys.modules["sglang.srt.multimodal.exact_gpu_image_preprocess"] = MagicMock()

if __name__ == "__main__":
    importlib.import_module("sglang.cli.main").main()
