"""`dense_start` on real diffusers pipelines with random weights."""

from contextlib import nullcontext
from types import SimpleNamespace

import diffusers
import pytest
import torch

from attention_dispatch import InvalidArguments, dense_start, record

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("installed")]


def wan():
    """It updates its progress bar. Each step calls the model twice, and its last steps use a second model."""
    sizes = {"num_attention_heads": 1, "attention_head_dim": 12, "text_dim": 8, "ffn_dim": 8, "num_layers": 1}
    first, second = (diffusers.WanTransformer3DModel(**sizes, freq_dim=8) for _ in range(2))
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    pipe = diffusers.WanPipeline(None, None, None, scheduler, first, second, boundary_ratio=0.5)
    text = dict.fromkeys(("prompt_embeds", "negative_prompt_embeds"), torch.randn(1, 4, 8))
    return pipe, {**text, "height": 32, "width": 32, "num_frames": 1, "output_type": "latent"}, 4


def ddim():
    """It iterates over its progress bar."""
    blocks = {
        "down_block_types": ["DownBlock2D"],
        "up_block_types": ["UpBlock2D"],
        "block_out_channels": [32],
    }
    unet = diffusers.UNet2DModel(sample_size=4, layers_per_block=1, **blocks)
    return diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()), {"output_type": "np"}, 1


def sparse_steps(pipe, arguments, calls_a_step, steps):
    pipe.set_progress_bar_config(disable=True)
    with record() as calls:
        pipe(**arguments, num_inference_steps=steps)
    served = [call.provider == "sparse" for call in calls]
    assert served == [each for each in served[::calls_a_step] for _ in range(calls_a_step)]
    return served[::calls_a_step]


@pytest.mark.parametrize("make", [wan, ddim])
def test_each_generation_starts_dense(make):
    pipe, *rest = make()
    dense_start(pipe, share=0.9, min_seq=0)
    handle = dense_start(pipe, min_seq=0)
    assert sparse_steps(pipe, *rest, 5) == [False] + [True] * 4
    assert sparse_steps(pipe, *rest, 6) == [False] * 2 + [True] * 4
    handle.remove()
    assert sparse_steps(pipe, *rest, 2) == [False] * 2
    dense_start(pipe, share=0, min_seq=0)
    assert sparse_steps(pipe, *rest, 2) == [True] * 2


def test_a_generation_that_fails_leaves_the_model_as_it_was():
    def fail(pipe, step, timestep, tensors):
        return 1 / 0 if step == 2 else tensors

    pipe, arguments, calls_a_step = wan()
    dense_start(pipe, min_seq=0)
    with pytest.raises(ZeroDivisionError):
        sparse_steps(pipe, {**arguments, "callback_on_step_end": fail}, calls_a_step, 5)
    assert "forward" not in vars(pipe.transformer)
    assert sparse_steps(pipe, arguments, calls_a_step, 3) == [False, True, True]


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_model_has_one_graph_for_each_phase(in_place):
    graphs = []

    def backend(graph, inputs):
        graphs.append("sparse_attention" in graph.code)
        return graph

    torch.compiler.reset()
    pipe, arguments, _ = ddim()
    dense_start(pipe, min_seq=0)
    if in_place:
        pipe.unet.compile(backend=backend, fullgraph=True)
    else:
        pipe.unet = torch.compile(pipe.unet, backend=backend, fullgraph=True)
    for _ in range(2):
        pipe(**arguments, num_inference_steps=3)
    assert graphs == [False, True]


def attends_sparsely(unet):
    with record() as calls, torch.no_grad():
        unet(torch.randn(1, 3, 4, 4), 0)
    return calls[0].provider == "sparse"


def test_nested_bars_with_arguments_of_the_pipelines_own():
    pipe = diffusers.MarigoldDepthPipeline(ddim()[0].unet, None, None, None, None)
    pipe.set_progress_bar_config(disable=True)
    dense_start(pipe, share=0.5, min_seq=0)
    for _ in pipe.progress_bar(range(0, 4, 2), leave=True, desc="batches"):  # As its `__call__` has them.
        steps = pipe.progress_bar(torch.arange(4), leave=False, desc="steps")
        assert [attends_sparsely(pipe.unet) for _ in steps] == [False, False, True, True]


def test_a_bar_of_the_users_own():
    pipe, *rest = ddim()
    pipe.progress_bar = lambda steps: steps
    dense_start(pipe, min_seq=0)
    assert sparse_steps(pipe, *rest, 3) == [False, True, True]


def test_a_bar_that_its_context_manager_yields():
    (pipe, *rest), updates = wan(), []
    pipe.progress_bar = lambda total: nullcontext(SimpleNamespace(update=lambda: updates.append(total)))
    dense_start(pipe, min_seq=0)
    assert sparse_steps(pipe, *rest, 3) == [False, True, True]
    assert updates == [3] * 3


def test_a_second_denoiser_moves_too_until_the_bar_is_closed():
    pipe, *_ = ddim()
    pipe.unconditional_transformer = ddim()[0].unet  # As in Ideogram 4.
    dense_start(pipe, share=0.2, min_seq=0)
    bar = pipe.progress_bar(total=5)
    bar.update()
    assert attends_sparsely(pipe.unconditional_transformer)
    bar.close()
    assert not attends_sparsely(pipe.unconditional_transformer)


def test_mistakes_are_named_at_once():
    pipe, *_ = ddim()
    for target, options, words in [
        (pipe.unet, {}, "pass a diffusers pipeline"),
        (pipe, {"share": 20}, "from 0 to 1"),
        (pipe, {"top": 0.9}, "top_p"),
    ]:
        with pytest.raises(InvalidArguments, match=words):
            dense_start(target, **options)
