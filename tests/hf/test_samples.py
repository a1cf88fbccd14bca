"""The prompts and questions of `eval`, read back as text."""

import itertools
import re

import pytest

from turboquant_c.measure.samples import TASKS, cut_samples, prose_tokens


def encode(text):
    return list(text.encode())


def text_of(tokens):
    return bytes(tokens).decode()


def sample_of(context, tasks):
    (sample,) = cut_samples(
        encode("~" * prose_tokens([94], context, tasks)), encode("^"), context, tasks, encode
    )
    return sample


def questions(sample, task):
    """Each question, with the tokens that are scored as its answer."""
    for each in sample.tasks[task]:
        places = iter(each.scored)
        for length in each.answers:
            answer = list(itertools.islice(places, length))
            asked = text_of(each.tokens[: answer[0]]).rpartition("Q: ")[2]
            yield asked, text_of(each.tokens[place] for place in answer).strip()
        assert next(places, None) is None


@pytest.mark.parametrize(("context", "scored"), [(64, 16), (1000, 248), (4096, 256)])
def test_text_and_recall_see_the_text_untouched(context, scored):
    samples = cut_samples(list(range(3 * context - 4)), [-1], context, ["text", "recall"], encode)
    assert len(samples) == 2
    for index, sample in enumerate(samples):
        first, (text,), (recall,) = index * (context - 1), *map(sample.tasks.get, TASKS[:2])
        assert sample.prompt + text.tokens == [-1, *range(first, first + context - 1)]
        assert len(text.scored) == len(set(recall.tokens)) == scored
        assert set(recall.tokens) <= set(sample.prompt[1 : len(sample.prompt) // 2])
        assert recall.tokens != sorted(recall.tokens)


@pytest.mark.parametrize("context", [64, 65, 300, 1000, 4096])
def test_any_tasks_share_a_prompt_within_the_context(context):
    for count in range(1, len(TASKS) + 1):
        for tasks in itertools.combinations(TASKS, count):
            sample = sample_of(context, tasks)
            assert set(sample.tasks) == set(tasks) or context < 4096
            assert text_of(sample.prompt[:1]) == "^"
            assert len(sample.prompt) == context - min(context // 32 * 8, 256)
            for each in itertools.chain(*sample.tasks.values()):
                assert each.scored
                assert len(sample.prompt + each.tokens) <= context


@pytest.mark.parametrize("context", [512, 4096])
def test_each_fact_is_stated_in_the_first_half(context):
    sample = sample_of(context, ["facts"])
    prompt, asked = text_of(sample.prompt), dict(questions(sample, "facts"))
    assert set(prompt[len(prompt) // 2 :]) == {"~"}
    assert len(asked) == prompt.count("\n") // 2 > 0
    for question, answer in asked.items():
        name = re.search(r" ([A-Z]\w+ [A-Z]\w+)", question)[1]
        assert re.search(f"{name} .* {answer}", prompt)


@pytest.mark.parametrize("tasks", [["pairs"], TASKS])
def test_each_key_has_one_value_far_back(tasks):
    sample = sample_of(16384, tasks)
    prompt, asked = text_of(sample.prompt), dict(questions(sample, "pairs"))
    assert len(asked) == 48
    assert ("~" in prompt) == ("text" in tasks)
    for question, answer in asked.items():
        key = re.search(r"parcel (\w+)", question)[1]
        assert re.findall(f"Parcel {key} has the code (\\d+)", prompt) == [answer]
        assert key not in prompt[-1024:]


def test_each_answer_follows_its_chain_to_the_value():
    sample = sample_of(16384, ["chains"])
    prompt, asked = text_of(sample.prompt), dict(questions(sample, "chains"))
    statements = re.findall(r"let (\w+) = (\w+);", prompt)
    sources = dict(statements)
    assert len(asked) == 48 < len(sources) // 4
    assert len(sources) == len(statements)
    for question, answer in asked.items():
        chain = [re.search(r"Trace (\w+)", question)[1]]
        while chain[-1] in sources:
            chain.append(sources[chain[-1]])
        assert (len(chain), answer) == (5, " = ".join(chain[1:]))
        places = [prompt.index(f"let {name} ") for name in chain[:-1]]
        assert places == sorted(places, reverse=True)
