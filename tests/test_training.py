import pytest
import torch

from conformance.errors import UsageError
from conformance.training.loop import Trainer, train
from conformance.training.plan import MODELS, TRAINING_RECIPES, Trained, Training
from conformance.training.study import judge


def ending_at(loss):
    return Trained([(0, 3.0), (9, loss)], 0.0, 0, [])


@pytest.mark.parametrize(
    ("recipe", "outcome", "status", "unexpected"),
    [
        ("autocast-bf16", ending_at(1.4), "pass", False),
        ("autocast-bf16", ending_at(1.6), "fail", True),
        ("autocast-bf16", ending_at(None), "fail", True),
        ("bf16", ending_at(1.6), "fail", False),
        ("bf16", "the worker died", "error", True),
        ("no-unscale", ending_at(1.6), "fail", False),
        ("no-unscale", ending_at(1.4), "pass", True),
    ],
)
def test_the_limit_is_four_deviations_above_fp32s_mean(recipe, outcome, status, unexpected):
    result = judge(Training("gpt", recipe, 9, 0), outcome, [ending_at(loss) for loss in (1.0, 1.1, 1.2)])
    assert (result.limit, result.status, result.unexpected) == (1.5, status, unexpected)


def test_nothing_is_judged_without_fp32():
    with pytest.raises(UsageError, match="no torchaudio"):
        judge(Training("transducer", "bf16", 9, 0), ending_at(1), ["no torchaudio"] * 2)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("recipe", TRAINING_RECIPES)
def test_each_recipe_computes_in_its_dtypes(model, recipe):
    trainer, seen = Trainer(Training(model, recipe, 20, 0)), set()
    for module in trainer.model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    trainer.step(1, trainer.model.batch(4, torch.Generator().manual_seed(0)))
    half = torch.bfloat16 if "bf16" in recipe else torch.float16
    assert seen == {torch.float32 if recipe == "fp32" else half}
    assert {weight.dtype for weight in trainer.weights} == {torch.bfloat16 if recipe == "bf16" else torch.float32}


def test_bf16_weights_lose_updates_and_master_weights_do_not():
    lost = {recipe: train(Training("gpt", recipe, 10, 0)).lost_updates for recipe in ("bf16", "bf16-master")}
    assert lost["bf16-master"] < 0.005 < 0.05 < lost["bf16"]


def test_the_command_trains_every_layout_alike_and_fails_the_planted_fault(project):
    process = project.run("train", "--model=gpt", "--recipe=fp32,no-unscale", "--steps=30")
    assert process.returncode == 0, process.stdout + process.stderr
    runs = project.results("reports/latest/training")["training"]
    sound = {(run["world_size"], run["accumulation"]): run["final_loss"] for run in runs if run["recipe"] == "fp32"}
    assert sound == pytest.approx(dict.fromkeys([(1, 1), (1, 4), (2, 1)], runs[0]["fp32_losses"][0]), abs=0.001)
    assert [run["status"] for run in runs if run["planted"]] == ["fail"]
    assert project.run("report", "reports/latest/training", "--out=table").returncode == 0
    assert "falls behind, as it must" in (project.folder / "table/table.md").read_text()
    assert (project.folder / "table/index.html").read_text().count("<polyline") == 2 * len(runs)
