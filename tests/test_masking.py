import pytest
from support.commands import python, run
from support.records import Loop

from cofcallbacks.masking import is_credential, mask, mask_command, mask_text

CREDENTIALS = "hub_token HF_TOKEN api_key apiKey --password db.passwd AWS_SECRET_ACCESS_KEY AWS_ACCESS_KEY_ID token"
CREDENTIALS += " api_keys hf_token_read db_pwd use_auth_token"
PLAIN = "max_tokens tokenizer tokens_per_s eos_token pad_token_id label_key max_new_tokens keyword author passes"
PLAIN += " n_token num_pass cache_key hf_tokenizer PWD"


def test_names():
    assert [name for name in f"{CREDENTIALS} {PLAIN}".split() if is_credential(name)] == CREDENTIALS.split()


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("https://me:pw@host/repo.git", "https://***@host/repo.git"),
        ("https://host/file?token=abc&page=2", "https://host/file?token=***&page=2"),
        ("{'api_key': 'a b', 'lr': 1}", "{'api_key': ***, 'lr': 1}"),
        ("Authorization: Bearer abc", "Authorization: ***"),
        ("train --hub_token abc --lr 1", "train --hub_token *** --lr 1"),
        ("postgresql://me:a/b@host/db", "postgresql://***@host/db"),
        ("https://host:80/@scope/file", "https://host:80/@scope/file"),
        ("https://host/f?sv=1&sig=abc&X-Amz-Signature=def", "https://host/f?sv=1&sig=***&X-Amz-Signature=***"),
        ("KeyError: 'loss'", "KeyError: 'loss'"),
        ("hub_token=None", "hub_token=None"),
    ],
)
def test_text(text, masked):
    assert mask_text(text) == masked


def test_commands_and_nested_values():
    command = ["x", "--api_key", "a b", "--password=a,b", "db.password=c", "--use_token", "--max_tokens", "9", "sesame"]
    assert " ".join(mask_command(command, ["sesame"])) == (
        "x --api_key *** --password=*** db.password=*** --use_token --max_tokens 9 ***"
    )
    assert mask({"hub": [{"token": 123, "name": "n"}]}) == {"hub": [{"token": "***", "name": "n"}]}


def test_the_git_url_loses_its_login():
    run("git", "init", "-q")
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--allow-empty", "-m", "first")
    run("git", "remote", "add", "origin", "https://me:sesame@example.com/repo.git")
    code = "from cofcallbacks.devices.environment import quick_environment as facts\nprint(facts()['git_url'])"
    assert python(code).stdout == "https://***@example.com/repo.git\n"


def test_a_setting_that_an_error_quotes_is_masked():
    summary = Loop(settings={"hparams.api_key": "sk-sesame"}).finish(ValueError("bad key sk-sesame")).summary
    assert summary["failure"]["error"] == "ValueError: bad key ***"
