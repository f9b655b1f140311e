"""Answers each line of JSON on standard input with one on standard output. It opens no port for requests."""

import json
import os
import sys
import traceback
import types

# Set before vLLM is imported. Without an address, it would look its own up by way of a public one.
PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
ONE_PROCESS = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_LOGGING_LEVEL": "WARNING"}


def failure(error):
    traceback.print_exc()
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({os.path.basename(place.filename)}:{place.lineno})"


def answer(folder, tokens, logits_file, drafter):
    import torch

    from tests.servers.worker import running

    try:
        config, model = running.load(folder, drafter)
    except Exception as error:
        return {"refusal": failure(error)}
    facts = running.facts(model)
    if drafter:
        return facts | {"failure": "a drafter is only loaded"}
    try:
        torch.save(running.logits(config, model, tokens), logits_file)
    except Exception as error:
        return facts | {"failure": failure(error)}
    return facts


def main():
    os.environ.update(PRIVATE | ONE_PROCESS)
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to standard output.
    # It names compiled operators, which a CPU build of torch cannot load.
    sys.modules["torchvision._meta_registrations"] = types.ModuleType("torchvision._meta_registrations")
    from tests.servers.worker import running

    running.install()
    for line in sys.stdin:
        print(json.dumps(answer(**json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main()
