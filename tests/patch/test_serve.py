"""OpenAI's client against `megawatt serve` on loopback, with a tiny model."""

import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from decoding import model_of
from tiny import tokenizer

import megawatt

openai = pytest.importorskip("openai")
pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")

# The command, with a note at each step of whether a graph could be captured. A model's process imports it again.
LAUNCHER = """
import sys

from megawatt.cli import main
from megawatt.engines.decode.batch_engine import BatchEngine
from megawatt.runtime import pausing, threads

def watched(*args, step=BatchEngine.step):
    with threads.holding_others.value():
        print("step:", threads.why_thread_unsafe() or "may be captured", flush=True)
    return step(*args)

BatchEngine.step, pausing._MAX_WAIT_SECONDS = watched, 2
if __name__ == "__main__":
    sys.exit(main())
"""
PROMPTS = ["w5 w6 w7", "w9", "w20 w21 w22 w23 w24"]


def wait_for(server, port, log):
    while server.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    pytest.fail(log.read_text())


@pytest.mark.slow
@pytest.mark.smoke
def test_a_client_gets_stock_s_text_from_our_engine(tmp_path):
    stock, words, log = model_of("llama", eos_token_id=None).cpu(), tokenizer(), tmp_path / "log"
    words.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    for part in (stock, words):
        part.save_pretrained(name := str(tmp_path / "model"))
    (launcher := tmp_path / "launcher.py").write_text(LAUNCHER)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    paths = os.pathsep.join([str(Path(megawatt.__file__).parent.parent), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"}
    environment |= {} if torch.cuda.is_available() else {"MEGAWATT_BACKEND": "reference"}
    command = [sys.executable, launcher, "serve", name, "--continuous-batching", "--host=127.0.0.1", f"--port={port}"]
    direct = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0, http_client=direct)

    def chat(prompt, stream=False):
        messages = [{"role": "user", "content": prompt}]
        return client.chat.completions.create(model=name, messages=messages, max_tokens=6, temperature=0, stream=stream)

    with log.open("w") as output, subprocess.Popen(command, env=environment, stdout=output, stderr=output) as server:
        try:
            wait_for(server, port, log)
            with ThreadPoolExecutor() as pool:
                texts = [reply.choices[0].message.content for reply in pool.map(chat, PROMPTS)]
            pieces = [part.choices[0].delta.content or "" for part in chat(PROMPTS[0], stream=True) if part.choices]
        finally:
            server.terminate()
            try:
                server.wait(10)
            finally:
                server.kill()
    for prompt, text in zip([*PROMPTS, PROMPTS[0]], [*texts, "".join(pieces)], strict=True):
        ids = torch.tensor([words.encode(prompt)])
        expected = stock.generate(ids, max_new_tokens=6, eos_token_id=words.eos_token_id)[0, ids.shape[1] :]
        assert text.split() == words.decode(expected, skip_special_tokens=True).split()
    assert len(pieces) > 2
    assert {line for line in log.read_text().splitlines() if line.startswith("step:")} == {"step: may be captured"}
