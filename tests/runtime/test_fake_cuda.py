"""Whole updates on fake CUDA tensors. The operators that an update calls are counted."""

import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException

from ortsweep.parallel.backends.base import Backend
from ortsweep.parallel.mesh import Mesh
from ortsweep.store import records
from ortsweep.store.programs import load_program
from ortsweep.training.learner import Learner
from support import families, project
from support.embedders import EMBEDDING, save_embedder, write_pairs
from support.fake_gpu import FakeGpu
from support.families import LAYERS, PRECISIONS
from support.fusing import ran_fused
from support.layouts import layout
from support.pretrained import exported

pytestmark = [
    pytest.mark.usefixtures("workdir"),
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(torch.version.cuda is not None, reason="a CUDA build of torch would ask the driver"),
]
MICRO_BATCHES = 2
UNFUSED = {"fused_regions": False}


def later_update(trial, mesh=lambda: None):
    """The work of an update whose shapes have been seen."""
    with FakeGpu().present() as gpu:
        learner = Learner(trial.settings, trial.inputs, load_program(trial.inputs.artifacts), 1, mesh())
        assert learner.machine.executor == "torch"
        for _ in range(3):
            gpu.start_counting()
            learner.compute_gradients(1)
            assert gpu.reads == 0
            learner.apply_gradients(1)
    assert gpu.reads == 1
    # Only the batches come from the host, each in one piece of pinned memory.
    assert +gpu.work.with_host_tensors == {"_to_copy": gpu.pinned}
    if trial.settings.fused_regions:
        assert ran_fused(gpu.regions.values())
    return gpu.work


def attention_kernels(work):
    names = (name for name in work.kernels if name.endswith("attention_backward"))
    return {name.removeprefix("_scaled_dot_product").split("_")[1]: work.kernels[name] for name in names}


def unpadded(trial):
    records.write(trial.inputs.verdict, {"ignores_padding": True, "runs_unpadded": True})
    return trial


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", families.NAMES)
def test_an_update_without_regions_stays_on_the_gpu_and_takes_torchs_fused_kernels(name, precision):
    work = later_update(project.prepare(PRECISIONS[precision] | UNFUSED, families.config(name)))
    dtype = getattr(torch, precision)
    if name == "resnet":
        assert work.types_of("convolution_backward") == work.types_of("native_batch_norm_backward") == {dtype}
        return
    kernel = "flash" if precision == "bfloat16" and name != "bert" else "efficient"
    assert attention_kernels(work) == {kernel: LAYERS * MICRO_BATCHES}
    assert "_softmax" not in work.kernels and "region" not in work.kernels
    assert set(work.operations) == {dtype}
    norm = "_fused_rms_norm_backward" if name == "llama" else "native_layer_norm_backward"
    assert work.kernels[norm] == (2 * LAYERS + 1 + (name == "bert")) * MICRO_BATCHES
    assert work.types_of(norm) == work.types_of("_log_softmax") == {torch.float32}


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_micro_batch_of_uneven_texts_is_one_graph_of_few_products(recomputes):
    config = families.config("llama", uneven=True) | PRECISIONS["bfloat16"] | {"lora": {"rank": 4}}
    work = later_update(
        unpadded(project.prepare({"recompute_activations": recomputes, "fused_regions": not recomputes}, config))
    )
    assert work.from_host["graph"] == MICRO_BATCHES and work.from_host.total() <= 20
    assert work.kernels["_flash_attention_backward"] == LAYERS * MICRO_BATCHES
    if not recomputes:
        # Four layers of a block have three products forwards and five backwards. The first needs no input's gradient.
        assert work.kernels["mm"] + work.kernels["addmm"] == MICRO_BATCHES * (LAYERS * 4 * 8 - 2 + 2)
        assert not {"silu", "rsqrt", "_log_softmax", "_fused_rms_norm"} & work.kernels.keys()


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_attention_with_dropout_takes_our_kernel_unless_its_masks_may_vary(name):
    config = families.config(name, dropout=0.1) | PRECISIONS["bfloat16"] | UNFUSED
    trial = project.prepare({}, config)
    assert attention_kernels(later_update(unpadded(trial) if name == "bert" else trial)) == {
        "backward": LAYERS * MICRO_BATCHES
    }
    fastest = project.trial_of({"deterministic": False}, config)
    assert attention_kernels(later_update(fastest)) == {"cudnn": LAYERS * MICRO_BATCHES}


def test_two_passes_stay_on_the_gpu_and_the_first_micro_batch_runs_forward_once(monkeypatch):
    save_embedder()
    write_pairs(negatives=1)
    project.build_artifacts(trial := exported(EMBEDDING, PRECISIONS["bfloat16"] | UNFUSED | {"batch_size": 4}))
    # Autograd asks the driver, even for fake tensors.
    monkeypatch.setattr("ortsweep.objectives.contrastive.Contrastive.of_all", lambda _, x, batch: x.sum())
    monkeypatch.setattr(torch.Tensor, "requires_grad_", lambda x, *_: x)
    monkeypatch.setattr(torch.autograd, "grad", lambda loss, x: [x])
    assert later_update(unpadded(trial)).from_host["graph"] == (2 * MICRO_BATCHES - 1) + MICRO_BATCHES


class Unheard(Backend):
    """The first of two ranks on GPUs, whose messages go nowhere."""

    device = torch.device("cuda", 0)
    _start_send = _receive = _all_reduce = _reduce_scatter = _all_gather = lambda *_: None

    def _subgroup(self, ranks, name):
        return Unheard(0, len(ranks))


def test_zero_3_and_recomputation_stay_on_the_gpu_and_in_one_thread(monkeypatch):
    monkeypatch.setattr("ortsweep.parallel.data_parallel.overlap.ThreadPoolExecutor", None)
    settings = layout(dp=2, zero=3, backend="gloo") | {"recompute_activations": True, "batch_size": 2}
    settings |= PRECISIONS["bfloat16"] | {"weights_not_to_train": ["*layers.0.*"]}
    trial = project.prepare(settings, families.config("llama"))
    work = later_update(trial, lambda: Mesh(Unheard(0, 2), data=2))
    assert work.kernels["_scaled_dot_product_flash_attention"] == 2 * LAYERS * MICRO_BATCHES
    assert set(work.operations) == {torch.bfloat16}


def test_smoothing_and_the_average_stay_on_the_gpu():
    project.write_data()
    optimizer = {"momentum": 0.9, "ema_decay": 0.9, "groups": [{"weights": "1.*", "lr_scale": 2}]}
    work = later_update(project.prepare({"label_smoothing": 0.1, "optimizer": optimizer}))
    assert work.kernels["lerp_"] == 1


def test_the_fakes_do_notice():
    with FakeGpu().present():
        on_gpu = torch.ones(2, device="cuda")
        with pytest.raises(RuntimeError, match="device"):
            on_gpu + torch.ones(2)
        with pytest.raises(DataDependentOutputException):
            on_gpu.sum().item()


def test_the_users_own_loss_reads_nothing_back_though_it_selects_by_a_mask():
    project.write_data(project.tokens)
    model = {"factory": "torch.nn:Embedding", "args": {"num_embeddings": 11, "embedding_dim": 11}}
    assert later_update(
        project.prepare({"loss": "support.own_losses:selected"}, project.MLP | {"model": model})
    ).kernels
