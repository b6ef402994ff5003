"""The experts' products against float64, and what a GPU would be asked to do for them."""

import itertools

import numpy as np
import pytest
import torch

from ortsweep.jobs.compile import build_artifacts
from ortsweep.runtime.torch.operators import experts
from ortsweep.runtime.torch.operators.registry import KernelOptions
from ortsweep.store.programs import load_program
from ortsweep.training.learner import Learner
from support.fake_gpu import FakeGpu
from support.families import PRECISIONS
from support.mixtures import saved
from support.native import kernel, normal
from support.pretrained import exported
from support.project import relative_error

ENDS = np.cumsum([0, 1, 150, 0, 7, 3, 49, 0])
GROUPS = [slice(*each) for each in itertools.pairwise([0, *ENDS])]


def operands(inputs, outputs):
    """Returns x, dy, the matrices and a gradient so far; and then the product, and the gradient with that added."""
    x, dy, stack, so_far = normal((70, 3, inputs), (70, 3, outputs), *2 * [(len(ENDS), inputs, outputs)])
    rows, of_rows = (each.reshape(210, -1).astype(float) for each in (x, dy))
    product = np.concatenate([rows[own] @ matrix for own, matrix in zip(GROUPS, stack, strict=True)])
    return (x, dy, stack, so_far), (product.reshape(dy.shape), so_far + [rows[own].T @ of_rows[own] for own in GROUPS])


@pytest.mark.parametrize(("inputs", "outputs"), [(3, 37), (300, 400)])
def test_native_kernels_are_right_and_do_not_depend_on_the_threads(inputs, outputs):
    (x, dy, stack, so_far), (product, gradient) = operands(inputs, outputs)
    for name, given, expected in [
        ("ExpertProduct", (x, stack, ENDS, [0]), product),
        ("ExpertProduct", (x, stack.swapaxes(1, 2).copy(), ENDS, [1]), product),
        ("ExpertWeightGrad", (x, dy, ENDS, so_far), gradient),
        ("ExpertWeightGrad", (x, dy, ENDS), gradient - so_far),
    ]:
        (one,), (five,) = (kernel(name, 1, *given, threads=threads) for threads in (1, 5))
        assert np.abs(one - expected).max() < 1e-4
        assert one.tobytes() == five.tobytes()


def test_the_native_sum_of_each_tokens_picks():
    random = np.random.default_rng(0)
    rows, places = random.standard_normal((7, 3, 21), np.float32), random.permutation(21)
    (sums,) = kernel("SumOfPicks", 1, rows, places)
    np.testing.assert_allclose(sums, rows.reshape(21, -1)[places].reshape(rows.shape).sum(1, np.float64), atol=1e-6)


@pytest.mark.parametrize(("inputs", "outputs"), [(16, 24), (3, 37)])
def test_the_gpus_grouped_kernel_gets_the_right_operands(inputs, outputs, monkeypatch):
    """torch runs it on a CPU too, and has the same demands on its strides there."""
    grouped = torch.ops.aten._grouped_mm

    def as_on_some_gpus(a, b, ends):
        result = grouped(a, b, ends)
        assert b.ndim == 2 or inputs % 8 or b.data_ptr() == matrices.data_ptr(), "the matrices were copied"
        return result.index_fill(0, torch.tensor([0, 3, 7]), torch.nan) if b.ndim == 2 else result

    monkeypatch.setattr(experts.aten, "_grouped_mm", as_on_some_gpus)
    (*narrow, so_far), (product, gradient) = operands(inputs, outputs)
    (x, dy, stack), ends = (torch.tensor(each).bfloat16() for each in narrow), torch.tensor(ENDS).int()
    on_gpu = {"kind": "bfloat16", "options": KernelOptions(gpu_generation=9)}
    for turned, matrices in enumerate([stack, stack.mT.contiguous()]):
        found = experts.expert_product(x, matrices, ends, transB=turned, **on_gpu)
        assert relative_error(found.float().numpy(), product) < 0.01
    total = torch.tensor(so_far)
    assert experts.expert_weight_gradient(x, dy, ends, total, out=total, **on_gpu) is total
    assert relative_error(total.numpy(), gradient) < 0.01


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(torch.version.cuda is not None, reason="a CUDA build of torch would ask the driver")
@pytest.mark.parametrize("precision", ["bfloat16", "float32"])
def test_an_update_is_one_cuda_graph_if_the_products_are_one_kernel(workdir, precision):
    *_, config = saved("qwen3_moe")
    settings = PRECISIONS[precision] | {"lora": {"targets": ["q_proj", "experts"]}, "num_updates": 3}
    build_artifacts(trial := exported(config, settings | {"skip_padding": False}))
    with FakeGpu().present() as gpu:
        learner = Learner(trial.settings, trial.inputs, load_program(trial.inputs.artifacts), 1, None)
        for update in (1, 2, 3):
            gpu.start_counting()
            learner.compute_gradients(update)
    is_grouped, kernels = precision == "bfloat16", gpu.work.kernels
    assert (gpu.work.from_host["graph"], gpu.reads) == (is_grouped, 0)
    # Each of two layers has a product and its input's gradient. Its A and its B have their own gradient too.
    assert kernels["_grouped_mm" if is_grouped else "products_one_by_one"] == 2 * (2 + 3 + 3)
    assert {each.unfused_runs for key, each in gpu.regions.items() if "flatten" in str(key)} == {0}
