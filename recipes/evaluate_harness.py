"""Scores a packed model on tasks of lm-evaluation-harness, beside the original. It needs `pip install lm_eval`.

python recipes/evaluate_harness.py HuggingFaceTB/SmolLM2-135M-Instruct --format nvfp4 --tasks arc_easy --limit 200
python recipes/evaluate_harness.py smol-nvfp4 --tasks arc_easy    # a checkpoint that is packed already
"""

import argparse
from typing import Any

import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoTokenizer

import mxtensor as mx


def scores(model: Any, tasks: TaskManager, options: argparse.Namespace) -> dict[str, float]:
    # The harness takes a model that is already loaded, so it runs the packed weights as they are.
    harness = HFLM(model, tokenizer=AutoTokenizer.from_pretrained(options.model), batch_size=options.batch_size)
    results = lm_eval.simple_evaluate(
        harness, tasks=options.tasks, task_manager=tasks, limit=options.limit, bootstrap_iters=0, log_samples=False
    )["results"]
    return {
        f"{task} {metric.removesuffix(',none')}": value
        for task, metrics in results.items()
        for metric, value in metrics.items()
        if isinstance(value, float) and "_stderr" not in metric
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder or a Hub id")
    parser.add_argument("--format", help="convert the model to this format, and score it again")
    parser.add_argument("--tasks", nargs="+", default=["arc_easy"])
    parser.add_argument("--task-folder", help="take the tasks from this folder's YAML files, and not the harness's own")
    parser.add_argument("--limit", type=int, help="examples for each task; by default all")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--device")
    options = parser.parse_args()

    tasks = TaskManager(include_path=options.task_folder, include_defaults=options.task_folder is None)
    model = mx.load(options.model, device=options.device)
    columns = {"as loaded": scores(model, tasks, options)}
    if options.format:
        print(mx.convert(model, options.format).summary())
        columns[options.format] = scores(model, tasks, options)

    print(f"{'':40}" + "".join(f"{heading:>14}" for heading in columns))
    for metric in columns["as loaded"]:
        print(f"{metric:40}" + "".join(f"{column[metric]:14.4f}" for column in columns.values()))


if __name__ == "__main__":
    main()
