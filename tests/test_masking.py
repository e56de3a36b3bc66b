"""Every token here is made at run time, so that no scanner takes this file for a leak."""

import argparse
import base64
import dataclasses
import hashlib
import itertools
import json
import random
import string
import sys
import types
import uuid
from collections.abc import Mapping
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.commands import cof, files_holding, python, run

from cofcallbacks import load_run
from cofcallbacks.masking import is_credential, known_secrets, mask, mask_command, mask_text

BASE62, HEX = string.ascii_letters + string.digits, "0123456789abcdef"


def drawn(length, alphabet=BASE62, seed=0):
    return "".join(random.Random(seed * 1000 + length).choices(alphabet, k=length))


def encoded(value):
    return base64.urlsafe_b64encode(json.dumps(value).encode()).decode().rstrip("=")


def tokens(seed=0):
    def some(length, alphabet=BASE62):
        return drawn(length, alphabet, seed)

    return {
        "Hugging Face": "hf_" + some(34, string.ascii_letters),
        "OpenAI": "sk-proj-" + some(156, BASE62 + "_-"),
        "OpenAI, older": "sk-" + some(48),
        "Anthropic": "sk-ant-api03-" + some(95, BASE62 + "_-"),
        "DeepSeek": "sk-" + some(32, HEX),
        "GitHub": "ghp_" + some(36),
        "GitHub, fine-grained": f"github_pat_{some(22)}_{some(59)}",
        "GitLab": "glpat-" + some(20, BASE62 + "_-"),
        "W&B": f"wandb_v1_{some(27)}_{some(49)}",
        "W&B, self-hosted": "local-" + some(40, HEX),
        "Neptune": encoded({"api_address": "https://example.com", "api_key": some(32, HEX)}),
        "AWS": "AKIA" + some(16, string.ascii_uppercase + "234567"),
        "Google": "AIza" + some(35, BASE62 + "_-"),
        "Slack": f"xoxb-{some(12, string.digits)}-{some(13, string.digits)}-{some(24)}",
        "Telegram": f"{some(10, string.digits)}:AA{some(33)}",
        "Databricks": "dapi" + some(32, HEX),
        "JWT": f"{encoded({'alg': 'HS256'})}.{encoded({'sub': some(9)})}.{some(43)}",
        "PEM": "-----BEGIN {0}-----\n{1}\n{1}\n-----END {0}-----".format("RSA PRIVATE KEY", some(64)),
    }


HF = tokens()["Hugging Face"]
# Like W&B's older keys, it has the shape of a git commit.
HEX_KEY = drawn(40, HEX)

CREDENTIALS = "hub_token HF_TOKEN api_key apiKey --password db.passwd AWS_SECRET_ACCESS_KEY AWS_ACCESS_KEY_ID token"
CREDENTIALS += " api_keys hf_token_read db_pwd use_auth_token PGPASSWORD wandb.key smtp_pass slack_webhook_url"
PLAIN = "max_tokens tokenizer tokens_per_s eos_token pad_token_id label_key max_new_tokens keyword author passes"
PLAIN += " n_token num_pass cache_key hf_tokenizer d_key class_token cond_stage_key two_pass secret_len password_file"


def test_names():
    assert [name for name in f"{CREDENTIALS} {PLAIN}".split() if is_credential(name)] == CREDENTIALS.split()


@pytest.mark.parametrize("service", tokens())
def test_a_token_is_known_by_its_shape_under_any_name(service):
    for seed in range(20):
        token = tokens(seed)[service]
        assert mask({"model": token, "more": [token]}) == {"model": "***", "more": ["***"]}
        assert mask_command(["x", "--a", token, f"--b={token}", token]) == ["x", "--a", "***", "--b=***", "***"]
        assert mask_text(f"401 for '{token}', at 3") == "401 for '***', at 3"


def test_a_key_without_a_prefix_is_known_by_its_randomness():
    def missed(name, length, alphabet):
        return sum(mask(drawn(length, alphabet, seed), name) != "***" for seed in range(500))

    assert (missed("my_key", 40, HEX), missed("wandb", 40, HEX), missed("judge_token", 32, BASE62)) == (0, 0, 0)
    assert missed("judge", 32, BASE62) <= 10
    assert missed("storage", 40, BASE62 + "+/") <= 5


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("https://me:pw@host/repo.git", "https://***@host/repo.git"),
        ("https://host/file?token=abc&page=2", "https://host/file?token=***&page=2"),
        ("postgresql://me:a/b@host/db", "postgresql://***@host/db"),
        ("redis://:pw@host", "redis://***@host"),
        ("https://host/f?sv=1&sig=abc&X-Amz-Signature=def", "https://host/f?sv=1&sig=***&X-Amz-Signature=***"),
        ("POST https://hooks.slack.com/services/T0/B0/abc failed", "POST https://hooks.slack.com/services/*** failed"),
        ("https://discord.com/api/webhooks/12/abc", "https://discord.com/api/webhooks/***"),
        (f"https://chat.example.com/hooks/{drawn(26, HEX)}", "https://chat.example.com/hooks/***"),
        (f"https://host/send?key={uuid.UUID(drawn(32, HEX))}", "https://host/send?key=***"),
        ("{'api_key': 'a b', 'lr': 1}", "{'api_key': ***, 'lr': 1}"),
        ('{"password": "a\\"b", "lr": 1}', '{"password": ***, "lr": 1}'),
        ('"{\\"password\\": \\"a b\\"}"', '"{\\"password\\": ***}"'),
        ("Config(api_keys=['a', 'b'], token='c', lr=1)", "Config(api_keys=***, token=***, lr=1)"),
        ('os.environ["WANDB_API_KEY"] = "abc"', 'os.environ["WANDB_API_KEY"] = ***'),
        (f"wandb.login(key='{HEX_KEY}')", "wandb.login(key='***')"),
        (f"Incorrect API key provided: {HEX_KEY}", "Incorrect API key provided: ***"),
        ("Invalid API key: abc", "Invalid API key: ***"),
        ("hub:\n  token: abc\n  name: x", "hub:\n  token: ***\n  name: x"),
        ("Authorization: Bearer abc", "Authorization: ***"),
        ("curl -H 'Authorization: Token abc' -H 'A: b'", "curl -H 'Authorization: ***' -H 'A: b'"),
        ("Cookie: a=b; c=d\nHost: x", "Cookie: ***\nHost: x"),
        ("curl -u me:pw host", "curl -u me:*** host"),
        ("Server=db;Uid=me;Pwd=abc;Port=1", "Server=db;Uid=me;Pwd=***;Port=1"),
        ("Uid=me;PWD={a;b};Port=1", "Uid=me;PWD=***;Port=1"),
        ("train --hub_token abc --lr 1", "train --hub_token *** --lr 1"),
        ("train --api_keys abc def --lr 1", "train --api_keys *** *** --lr 1"),
        ("train --opts wandb.api_key abc lr 1", "train --opts wandb.api_key *** lr 1"),
        ("export HF_TOKEN=abc; module load cuda", "export HF_TOKEN=***; module load cuda"),
        ("export A=1 DB_PASS='a b'\"c\"d B=2", "export A=1 DB_PASS=*** B=2"),
        ("export DB_PASS=a'b c'd B=2", "export DB_PASS=*** B=2"),
        ("PGPASSWORD=a\\ b,c psql", "PGPASSWORD=*** psql"),
        ("export HF_TOKEN=${HF_TOKEN:-abc}\r\nls", "export HF_TOKEN=***\r\nls"),
        ("['sh', 'HF_TOKEN=abc', 'x'] and 'A_SECRET=c'", "['sh', 'HF_TOKEN=***', 'x'] and 'A_SECRET=***'"),
        ('password = Secret("a b"), f(pwd=a)b, x=1)', "password = ***), f(pwd=***, x=1)"),
        ("train --hub_token \\\n  abc \\\n  --lr 1", "train --hub_token \\\n  *** \\\n  --lr 1"),
        ("api_keys:\n  - abc\n  - def\nlr: 1", "api_keys:\n  - ***\n  - ***\nlr: 1"),
        ("db:\r\n  password: a long phrase\r\nlr: 1", "db:\r\n  password: ***\r\nlr: 1"),
        (f"echo {HEX_KEY} | wandb login", "echo *** | wandb login"),
        ("docker login -u me -p abc host; mkdir -p x", "docker login -u me -p *** host; mkdir -p x"),
        (f"a%3D{HF} 'a\\n{HF}' \x1b[31m{HF}", "a%3D*** 'a\\n***' \x1b[31m***"),
        ("setenv HF_TOKEN abc", "setenv HF_TOKEN ***"),
        ("#SBATCH --export=ALL,HF_TOKEN=abc,A=1", "#SBATCH --export=ALL,HF_TOKEN=***,A=1"),
        (f"wandb login {HEX_KEY}", "wandb login ***"),
        (f"wandb login --relogin {HEX_KEY}", "wandb login --relogin ***"),
        (f'export MY_KEY="{HEX_KEY}"', 'export MY_KEY="***"'),
        ("export NAS_PASS=hunter22", "export NAS_PASS=***"),
        ("--proxy bob:hunter22@10.0.0.1:3128", "--proxy bob:***@10.0.0.1:3128"),
        ("dsn=bob:hunter22@tcp(h:3306)/db", "dsn=bob:***@tcp(h:3306)/db"),
        ("cannot reach 'user:password@host'", "cannot reach 'user:***@host'"),
        ("bob@example.com:p@ss@smtp.example.com", "bob@example.com:***@smtp.example.com"),
        ("bob:a/b@db:5432 bob:123456@[::1] bob:abc@/db", "bob:***@db:5432 bob:***@[::1] bob:***@/db"),
        ("train --login bob:hunter22", "train --login bob:***"),
        ("https://host/ds/aBc?key=Ab3dE9fGh1&page=2", "https://host/ds/aBc?key=***&page=2"),
        ("with url: /v1/x?a=1&key=abc (Caused by X)", "with url: /v1/x?a=1&key=*** (Caused by X)"),
        ("https://host/?token=1234&rlkey=abc", "https://host/?token=***&rlkey=***"),
        ("https://sctapi.ftqq.com/SCT1Tabc.send", "https://sctapi.ftqq.com/***"),
        ("api_key: sesame is invalid", "api_key: *** is invalid"),
        ("password: not for you", "password: ***"),
    ],
    ids=itertools.count(),
)
def test_text(text, masked):
    assert mask_text(text) == masked
    assert mask_text(masked) == masked


@pytest.mark.parametrize(
    "text",
    [
        "Missing key: foo",
        "KeyError: 'loss'",
        'Missing key(s) in state_dict: "layer1.0.conv1.weight", "cls_token".',
        "Unexpected token: foo",
        "usage: x [--api-key API_KEY]\nx: error: argument --api-key: expected one argument; --hub_token is required",
        "Set HF_TOKEN to a token that may write, or pass --hub_token <TOKEN>",
        "hub_token=None, d_key=32, class_token=cls, eos_token='</s>'",
        "    rows = sorted(rows, key=lambda row: row[0])",
        "    model = load(name, token=args.token, api_key=os.environ['A'], password=password)",
        "    token = tokens[0] if token == last else first",
        "https://host:80/@scope/file",
        "ssh://git@github.com/me/repo.git",
        "https://pytorch.org/docs/hooks/index.html",
        f"docker://ubuntu:22.04@sha256:{drawn(64, HEX)}",
        "undefined symbol: _ZN2at4_ops5zeros4callEN3c108ArrayRefINS2_6SymIntEEENS2_8optionalINS2_10ScalarTypeEEE",
        'export HF_TOKEN=$MINE WANDB_API_KEY="$(cat ~/.wandb)" PWD=/home/me',
        "export GOOGLE_APPLICATION_CREDENTIALS=/home/me/key.json",
        "git clone https://me:${TOKEN}@host/repo.git",
        "Error at token=1234 of 4096; loss is nan at pass=300",
        "AssertionError: Token: 50300 out of range",
        "PermissionError: /run/secrets: Permission denied",
        "HF_TOKEN: not set; api_key: Field required",
        "Classify. Token: {x}",
        "model:\n  token: cls\n  pass: forward\n  low_pass: 8000hz",
        "token:\n  - cls\n  - 'mean'\n",
        "    y = x[i:j]@weight; c10::Error@libc10.so; docker login registry.example.com:5000",
        "    ph, pw = patchsize",
        "bob:$PASSWORD@host mailto:bob@example.com git@github.com:me/repo.git@dev cuda:0@node1",
        f"ubuntu:22.04@sha256:{drawn(64, HEX)} hf:org/model@dev timm:resnet50@main lora:adapter@best.pt",
        "metric:recall@10 metric:ndcg@k run:model@step-100 npm:left-pad@1.3.0 s3://bucket/a:b@c",
        "https://host/get?key=data/train.csv https://host/get?key={key}",
        "sk-learn-baseline-with-a-long-name hf_DistilBertForQuestionAnswering",
        f"--world_info={encoded({'localhost': list(range(8))})}",
    ],
    ids=itertools.count(),
)
def test_harmless_text_is_kept(text):
    assert mask_text(text) == text


def test_harmless_values_are_kept():
    values = {
        "d_key": [32, 64],
        "class_token": "cls",
        "cond_stage_key": "caption",
        "two_pass": 2,
        "refine_pass": "fast",
        "image_token": "<|reserved_special_token_250|>",
        "feature_key": "layer4.2.conv3",
        "checkpoint_key": "ema_resnet50x4v2",
        "pat": 100,
        "pass": 2,
        "use_auth_token": "no",
        "secret_len": 100,
        "password_file": "/run/secrets/db1",
        "cache_key": HEX_KEY,
        "revision": HEX_KEY,
        "run": str(uuid.UUID(drawn(32, HEX))),
        "drive_file_id": drawn(33),
        "wandb": "llama3-8b-lr3e-4",
        "tokenizer": "meta-llama/Llama-3.1-8B-Instruct",
        "columns": ["user", "password", "token", "key", "label"],
    }
    assert mask(values) == values
    command = [word for name, value in values.items() for word in (f"--{name}", str(value))]
    assert mask_command(command) == command
    assert known_secrets(command, values) == set()


def spellings(name, value):
    """What is shown of a setting, of both forms of an argument, and of a line of a config."""
    command = [f"{name}={value}", f"--{name}", str(value)]
    return [str(mask(value, name)), *mask_command(command)[::2], mask_text(f"a: 1\n{name}: {value}")]


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "token": ["cls", "mean", "avg_pool", "[CLS]", "<|endoftext|>", 512, 50257, ["cls", "mean"]],
        "model.token": ["cls", "last"],
        "pass": ["forward", 100],
        "pw": [0.5, "balanced"],
        "first_pass": ["beam10", "beam20"],
        "second_pass": ["4gram_lm"],
        "high_pass": ["butter4"],
        "band_pass": ["0.5-40Hz"],
        "audio_pass": ["8000hz"],
        "gemini_tokens": [1024, 131072, 2_000_000, "32k", [1024, 2048]],
        "message_secret": [256, 1000, 1024],
        "use_hf_token": ["configs/a.yaml", "data/train", "fit"],
        "credentials": ["keys/service.json"],
        "smiles": ["CCOc1ccccc1NCCNc1ccccc1OCCNCc1ccccc1Cl"],
        "strand": ["ACGTacGTAcgTTGaCAtgCAGtcATGcaTGAcgTA"],
        "run_name": ["Llama3x8BLoRAr16a32DPOv2SFTmixFP8kv"],
    }.items(),
)
def test_a_setting_under_a_name_with_two_meanings_is_kept(name, values):
    for value in values:
        assert [shown for shown in spellings(name, value) if "***" in shown] == []
        assert known_secrets([], {name: value}) == set()


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "token": ["sesame", "admin", 12345678, HEX_KEY, "cls_sesame", ["cls", "sesame"]],
        "pass": ["sesame", 1234, "first1"],
        "password": ["first", 100, 1234, "a.txt"],
        "pw": ["correcthorse"],
        "first_pass": [HEX_KEY],
        "nas_pass": ["beam10"],
        "api_key": [123456, "default", f"{HEX_KEY}.key"],
        "gemini_tokens": [HEX_KEY],
        "secret": [1234, "sesame"],
        "use_auth_token": [HEX_KEY, "Sesame1"],
        "aws_secret_access_key": ["/Zq8vK2mP9xL4nR7tabcdefghijklmnopqrstuvw"],
    }.items(),
    ids=itertools.count(),
)
def test_a_secret_under_such_a_name_is_masked(name, values):
    for value in values:
        assert [shown for shown in spellings(name, value) if "***" not in shown] == []


def test_a_logins_password_is_masked_where_an_error_quotes_it():
    command = ["--proxy", "bob:sesame-a@10.0.0.1:3128", "--login", "bob:sesame-b", "-u", "bob:sesame-c"]
    assert mask_command(command) == ["--proxy", "bob:***@10.0.0.1:3128", "--login", "bob:***", "-u", "bob:***"]
    assert known_secrets(command, {}) == {"sesame-a", "sesame-b", "sesame-c"}


@given(st.binary(), st.uuids(), st.sampled_from(["model", "revision", "run", "output_dir", "resume", "data"]))
def test_hashes_and_uuids_are_kept(data, run_id, name):
    for value in (*(digest(data).hexdigest() for digest in (hashlib.md5, hashlib.sha1, hashlib.sha256)), str(run_id)):
        for shown in (value, f"/scratch/runs/{value}/last.ckpt", f"org/model@{value}"):
            assert mask(shown, name) == shown


@pytest.mark.trainer
def test_no_default_of_the_trainers_is_lost():
    import peft
    import transformers
    import trl

    classes = [transformers.Seq2SeqTrainingArguments, trl.SFTConfig, trl.DPOConfig, peft.LoraConfig]
    defaults = {field.name: field.default for each in classes for field in dataclasses.fields(each)}
    defaults |= transformers.GenerationConfig().to_dict() | transformers.GPT2Config().to_dict()
    assert len(defaults) > 200
    assert mask(defaults) == defaults
    assert {name for name in defaults if is_credential(name)} - {"push_to_hub_token"} == {"hub_token"}


@pytest.mark.parametrize(
    ("command", "masked"),
    [
        (["--api_key", "a b", "data", "--password=a,b", "db.pwd=c"], "--api_key *** data --password=*** db.pwd=***"),
        (["--use_auth_token", "--max_tokens", "9", "sesame"], "--use_auth_token --max_tokens 9 ***"),
        (["--api_keys", "A", "B==", "--files", "c", "d"], "--api_keys *** *** --files c d"),
        (["--opts", "wandb.api_key", "X", "model.d_key", "32"], "--opts wandb.api_key *** model.d_key 32"),
        (["--task", "token", "data.txt", "--password", "-x1"], "--task token data.txt --password ***"),
        (["++logger.api_key=a", "+keys=[a,b]", f"--my_key={HEX_KEY}"], "++logger.api_key=*** +keys=[a,b] --my_key=***"),
        (["--header", "Authorization: Token X"], "--header Authorization: ***"),
        (["bash", "-c", "HF_TOKEN=a python x.py"], "bash -c HF_TOKEN=*** python x.py"),
        (["python", "make_secret", "--n", "3"], "python make_secret --n 3"),
    ],
)
def test_commands(command, masked):
    assert " ".join(mask_command(command, ["sesame"])) == masked


def test_nested_values():
    assert mask({"hub": [{"token": 12345678, "name": "n"}]}) == {"hub": [{"token": "***", "name": "n"}]}
    assert mask({"opts": ["wandb.api_key", "X", "lr", 1]}) == {"opts": ["wandb.api_key", "***", "lr", 1]}


@given(st.text(), st.text(), st.text(min_size=6).filter(lambda secret: "*" not in secret))
def test_no_text_keeps_a_known_secret_or_a_token(before, after, secret):
    masked = mask_text(f"{before}{secret}{after} {HF} {after}", [secret])
    assert secret not in masked
    assert HF[3:] not in masked


def test_a_secret_inside_another_and_an_escaped_one_leave_nothing():
    assert mask_text(f"x {HF} y", [HF[5:15]]) == "x *** y"
    assert mask_text("'a\\\\b/c d' a%5Cb%2Fc%20d", ["a\\b/c d"]) == "'***' ***"


@pytest.mark.slow
def test_masking_takes_linear_time():
    """Each of these takes a second at most. A pattern that scanned again from each start would take hours."""
    code = """
import signal
from cofcallbacks.masking import mask, mask_text
signal.setitimer(signal.ITIMER_VIRTUAL, 60)
units = ["a", "aB", "a1", " ", "key=", "key=[", "pwd=/", "://a:", "-eyJ", "token: ", "http://", "--tokens a ", "'"]
for unit in [*units, "=a:", "a:@", "?key=", "token=cls_"]:
    text = unit * (100_000 // len(unit))
    mask_text(f"key {text} @"), mask(text, "my_pass"), mask("x", text)
print("done")
"""
    assert python(code).stdout == "done\n"


def test_secrets_are_found_at_any_depth():
    from omegaconf import OmegaConf

    @dataclasses.dataclass(slots=True)
    class Judge:
        api_key: str
        name: str = "a-long-name"

    resolved = []
    OmegaConf.register_new_resolver("counted", lambda: resolved.append(1), replace=True)
    config = {"a": "???", "b": "${counted:}", "c": [{"password": "in-omegaconf"}], "d": "by-reference", "token": "${d}"}
    hparams = {
        "logger": {"wandb": [{"api_key": "in-a-list", "project": "a-project"}]},
        "args": argparse.Namespace(hub_token="in-argparse", opts=["db.password", "in-opts", "name", "a-name"]),
        "more": types.SimpleNamespace(judge=Judge("in-a-dataclass"), api_keys=("first-key", "second-key")),
        "cfg": OmegaConf.create(config),
        "db": "postgresql://me:in-a-url@host/db",
    }
    assert known_secrets([], hparams) == {
        *("in-a-list", "in-argparse", "in-opts", "in-a-dataclass", "first-key", "second-key"),
        *("in-omegaconf", "by-reference", "me:in-a-url", "in-a-url"),
    }
    assert resolved == []


def test_odd_and_huge_values_neither_raise_nor_hide_a_secret():
    reads = itertools.count()

    class Endless(Mapping):
        def __iter__(self):
            return map(str, itertools.count())

        def __getitem__(self, key):
            next(reads)
            return Endless()

        def __len__(self):
            raise RuntimeError

    class BrokenConfig:
        def __getattribute__(self, name):
            raise RuntimeError

    hparams = {"endless": Endless(), "broken": BrokenConfig(), "rows": [list(range(1000))] * 100_000, 3: 10**5000}
    hparams |= {"itself": hparams, "token": 10**5000, "a": {"b": {"c": {"d": {"api_key": "sesame"}}}}}
    assert known_secrets([], hparams) == {"sesame"}
    assert next(reads) < 20_000


def test_the_git_url_loses_its_login():
    run("git", "init", "-q")
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--allow-empty", "-m", "first")
    run("git", "remote", "add", "origin", "https://me:sesame@example.com/repo.git")
    code = "from cofcallbacks.devices.environment import quick_environment as facts\nprint(facts()['git_url'])"
    assert python(code).stdout == "https://***@example.com/repo.git\n"


@pytest.mark.trainer
def test_a_nested_hyperparameter_that_an_error_quotes_is_masked():
    import lightning
    import torch

    from cofcallbacks import CofTimer

    class Net(lightning.LightningModule):
        def __init__(self, api_key, services, d_key):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            quoted = self.hparams.api_key, self.hparams.services["judge"].password
            raise ValueError(f"refused {quoted}. Missing key: foo")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    net = Net("sesame-a", {"judge": argparse.Namespace(password="sesame-b")}, 32)
    trainer = lightning.Trainer(accelerator="cpu", logger=False, max_steps=1, callbacks=[CofTimer()])
    with pytest.raises(ValueError, match="sesame-b"):
        trainer.fit(net, torch.utils.data.DataLoader(torch.zeros(2, 1)))
    summary = load_run("cof").summary
    assert summary["failure"]["error"] == "ValueError: refused ('***', '***'). Missing key: foo"
    assert (summary["settings"]["hparams.api_key"], summary["settings"]["hparams.d_key"]) == ("***", 32)
    assert files_holding("cof", "sesame-a") == files_holding("cof", "sesame-b") == []


def test_a_commands_record_and_report_hold_no_secret():
    arguments = ["--hf", HF, "--api_keys", "sesame-a", "sesame-b", "--opts", "wandb.api_key", "sesame-c", "d_key", "32"]
    arguments += ["--notify", "https://hooks.slack.com/services/T0/B0/sesame-d", "--db", "Uid=me;Pwd=sesame-e"]
    cof("run", "-o", "out", "--", sys.executable, "-c", "", *arguments)
    cof("report", "out", "-o", "out/report.html")
    assert files_holding("out", "sesame") == files_holding("out", HF) == []
    assert "d_key 32" in " ".join(load_run("out").summary["environment"]["command"])
    assert "d_key 32" in Path("out/report.html").read_text()
