"""Generated answers, in `ortsweep predict` and in the report, against transformers on one prompt at a time."""

import html
import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from ortsweep.errors import UserError
from ortsweep.evaluation.generation import Writing, generate_with_transformers
from ortsweep.evaluation.predict import predict
from ortsweep.jobs import answer as job
from ortsweep.jobs.evaluate import evaluate
from ortsweep.report.page import write_report
from ortsweep.report.summary import summarize
from ortsweep.sweep.expand import plan_sweep
from support import project
from support.chats import chat_config, save_chat_model, save_chat_tokenizer, template_of, turns, write_chats, write_rows
from support.forked import run
from support.pretrained import trained

pytestmark = pytest.mark.slow

CHATS = [turns("Say yes.", "yes"), turns("What is the capital of France?", "Paris."), turns("Hello", "<b>Hi, Café")]
ANSWERS = [chat[-1]["content"] for chat in CHATS]
LEARNING = {"training_optimizer_name": "Adam", "lr_params.initial_lr": 0.02, "num_updates": 60, "batch_size": 3}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """A model that has learnt CHATS by heart."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("sweep"))
        save_chat_model()
        write_chats(CHATS)
        config = chat_config(test="chats.jsonl", test_fraction=None, context=64, missing="drop")
        evaluate(trial := trained(config, LEARNING))
        summarize(plan_sweep(trial.config))
    return folder, trial.config


@pytest.fixture
def plan(sweep, workdir):
    shutil.copytree(sweep[0], workdir, dirs_exist_ok=True)
    return plan_sweep(sweep[1])


def predicted(source, folder="results/best", **options):
    predict(Path(folder), Path(source), Path("out.csv"), **options)
    return project.table("out.csv")


def by_transformers(folder, chat, most):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=most, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    return tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("has_folder", [True, False])
def test_prompts_and_conversations_are_answered(plan, has_folder):
    unseen = turns("Again", "yes", "Thanks", system="Be brief.")
    expected = by_transformers("results/best/huggingface", unseen, 12)
    if not has_folder:
        shutil.rmtree("results/best/huggingface")
    Path("new.txt").write_text("\n\n".join(chat[0]["content"] for chat in CHATS))
    assert predicted("new.txt") == [{"answer": each} for each in ANSWERS]
    assert predicted("chats.jsonl") == [{"answer": each} for each in ANSWERS]
    write_rows([{"id": 7}, {"id": 8, "prompt": "Say yes."}, {"messages": unseen}], "new.jsonl")
    found = predicted("new.jsonl", max_new_tokens=12)
    assert [list(row.values()) for row in found] == [["", "7"], ["yes", "8"], [expected, ""]]


def test_transformers_stops_at_the_end_of_the_answer_too(plan):
    assert GenerationConfig.from_pretrained("results/best/huggingface").eos_token_id == [1, 3]
    assert by_transformers("results/best/huggingface", CHATS[1][:1], 30) == "Paris."


def test_an_answer_that_is_cut_off_and_a_mistake_are_reported(plan, caplog):
    assert predicted("chats.jsonl", max_new_tokens=1)[1] == {"answer": "Par"}
    assert "3 of the answers had not ended within --max-new-tokens 1" in caplog.text
    with pytest.raises(UserError, match="Give at least 1"):
        predicted("chats.jsonl", max_new_tokens=0)
    with pytest.raises(UserError, match="line 1 has nothing to answer"):
        predicted(write_chats([CHATS[0][1:]], "new.jsonl"))


def test_the_report_shows_answers_before_and_after_and_generates_them_once(plan, monkeypatch):
    threads, chance = torch.get_num_threads(), torch.get_rng_state()
    job.answer(plan, threads + 1)
    assert torch.get_num_threads() == threads and torch.equal(torch.get_rng_state(), chance)
    rows = json.loads(Path("results/answers.json").read_text())["answers"]
    assert [(row["expected"], row["after"]) for row in rows] == [(each, each) for each in ANSWERS]
    Path(shutil.copytree("chatty", "base"), "generation_config.json").write_text('{"eos_token_id": [1, 3]}')
    assert [row["before"].removesuffix(" …") for row in rows] == [by_transformers("base", x[:1], 64) for x in CHATS]

    def fail(*_):
        raise MemoryError("none is left")

    monkeypatch.setattr(job, "generate_with_transformers", fail)
    job.answer(plan, 1)
    write_report(plan)
    page = Path("results/report.html").read_text()
    assert f"<td>{html.escape(ANSWERS[2])}</td></tr>" in page and "Train: 3 conversations" in page
    (config := Path("results/best/huggingface/config.json")).write_text(config.read_text() + " ")  # another model
    write_report(plan)
    assert "No answers were generated. `ortsweep predict`" in Path("results/report.html").read_text()
    job.answer(plan, 1)
    write_report(plan)
    assert "No answers were generated. MemoryError: none is left." in Path("results/report.html").read_text()


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_under_lora_one_model_gives_both_answers(workdir, monkeypatch, kind):
    save_chat_model(kind=kind, dtype="bfloat16")
    write_chats(CHATS)
    lora = {"lora": {"rank": 4, "alpha": 6}, "weights_to_train": ["*norm.weight" if kind == "llama" else "*ln_f.*"]}
    config = chat_config(test="chats.jsonl", test_fraction=None, context=64)
    evaluate(trial := trained(config, LEARNING | lora | {"num_updates": 10}))
    summarize(plan := plan_sweep(trial.config))
    merged, seen = AutoModelForCausalLM.from_pretrained("results/best/huggingface"), []
    tokens = torch.arange(20, 26).view(2, 3)

    def generate(model, *arguments):
        seen.append(model.eval()(tokens).logits.float())
        return generate_with_transformers(model, *arguments)

    monkeypatch.setattr(job, "generate_with_transformers", generate)
    monkeypatch.delattr(job, "load_for_generating")
    monkeypatch.setattr(job, "_MOST_NEW_TOKENS", 8)
    job.answer(plan, 1)
    rows = json.loads(Path("results/answers.json").read_text())["answers"]
    expected = [by_transformers("results/best/huggingface", chat[:1], 8) for chat in CHATS]
    assert [row["after"].removesuffix(" …") for row in rows] == expected
    pretrained = AutoModelForCausalLM.from_pretrained("chatty", dtype="float32")
    torch.testing.assert_close(seen, [each(tokens).logits for each in (pretrained, merged)], atol=1e-4, rtol=0)

    Path("results/answers.json").unlink()
    monkeypatch.setattr(job, "_device_for", lambda _: (torch.device("cpu"), torch.bfloat16))
    job.answer(plan, 1)
    assert 0 < (seen[3] - seen[1]).norm() < 0.05 * (seen[1] - seen[0]).norm()


def test_the_workflow_answers_once_and_keeps_the_report_if_that_job_fails(plan, workdir):
    Path("my.yaml").write_text(yaml.safe_dump(next(iter(plan.trials.values())).config))
    (in_the_way := Path("results/answers.json")).mkdir()
    run(workdir, succeeds=False)
    assert "Their job did not end" in Path("results/report.html").read_text()
    in_the_way.rmdir()
    assert run(workdir).jobs == ["answer", "report"]
    assert f"<td>{html.escape(ANSWERS[2])}</td></tr>" in Path("results/report.html").read_text()
    assert run(workdir).jobs == []


def test_a_long_prompt_loses_its_start_to_fit_the_models_positions(workdir):
    model = AutoModelForCausalLM.from_pretrained(save_chat_model(kind="gpt2", max_position_embeddings=16))
    prompts = [list(range(20, 50)), [20, 21], list(range(20, 33))]
    found = generate_with_transformers(model, Writing(str), prompts, 12)
    for answer, start, count in zip(found, [prompts[0][-8:], *prompts[1:]], [8, 12, 3], strict=True):
        expected = model.generate(torch.tensor([start]), max_new_tokens=count, eos_token_id=None)[0, len(start) :]
        assert answer == (str(expected.tolist()), False)


def test_a_factory_answers_too_and_stops_at_an_end_that_is_no_token(workdir):
    save_chat_tokenizer("words", template_of("vicuna").replace("</s>", "###"))
    data = {"train": write_chats(CHATS[:2]), "tokenizer": "words", "context": 48, "test_fraction": 0}
    gpt = {"model": {"factory": "ortsweep.models.gpt:gpt", "args": {"width": 32, "layers": 1}}, "data": data}
    trial = trained(gpt, LEARNING)
    assert predicted("chats.jsonl", trial.folder) == [{"answer": " yes"}, {"answer": " Paris."}]


def test_a_model_of_characters_continues_a_text_beyond_its_context(workdir):
    Path("a.txt").write_text("abcd " * 20)
    data = {"train": "a.txt", "context": 4, "test_fraction": 0}
    gpt = {"model": {"factory": "ortsweep.models.gpt:gpt", "args": {"width": 16, "layers": 1}}, "data": data}
    trial = trained(gpt, LEARNING)
    Path("new.txt").write_text("ab\nd\n")
    assert predicted("new.txt", trial.folder, max_new_tokens=7) == [{"answer": "cd abcd"}, {"answer": " abcd a"}]
    project.write_data()
    with pytest.raises(UserError, match="--max-new-tokens has no effect"):
        predicted("test", project.run().folder, max_new_tokens=7)
