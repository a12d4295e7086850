import conformance
import pytest
from ranks import REPOSITORY, Job, Rank, has_gpu, torchrun

CASES = REPOSITORY / "tests/testdata/conformance"


@pytest.mark.parametrize("device", ["cpu", "cuda"] if has_gpu() else ["cpu"])
def test_three_ranks_under_torchrun_give_the_bits_of_every_case(device: str) -> None:
    with torchrun(3, conformance.__file__, CASES, device) as process:
        assert process.communicate()[0] == "78 passed\n"
        assert process.returncode == 0


def test_gpu_gives_the_bits_of_the_small_cases(gpu: Job) -> None:
    def replay(rank: Rank) -> None:
        for case, wire, combine in [
            ("odd-hidden-7-experts", "fp8", "exact"),
            ("dropped-slots-u32", "bf16", "local"),
            ("idle-ranks", "fp8-pow2", "exact"),
            ("no-tokens", "bf16", "exact"),
        ]:
            conformance.check(
                rank.mesh(), rank.device, rank.put, rank.get, CASES / f"{case}.safetensors", wire, combine
            )

    gpu.run(3, replay)
