"""What a server's source says of its models. The source is parsed, and never run."""

import ast
import re
from collections import defaultdict
from functools import cache

FUSING_TABLES = re.compile("packed_modules_mapping|stacked_params_mapping|orig_to_new_stacked")
MODEL_CLASS = re.compile("For(CausalLM|ConditionalGeneration)$")
LINEAR_CLASS = re.compile(r"(nn\.)?(Replicated|Gate|\w+Parallel)?Linear")


class Source:
    """`package` is the folder of vllm or of sglang."""

    def __init__(self, package):
        self.package = package
        folders = ("model_executor/models", "models", "srt/models")
        self.files = sorted(file for folder in folders for file in (package / folder).rglob("*.py"))

    def fused_sets(self):
        """The layers that it loads into one, with the files that say so."""
        found = defaultdict(set)
        for file in self.files:
            for name, table in _literals(file, FUSING_TABLES):
                for members in _sets_in(name, table):
                    if len(members) > 1 and all(isinstance(member, str) for member in members):
                        found[tuple(member.strip(".") for member in members)].add(file.stem)
        return found

    def architectures(self):
        """The files of each model class that it has code of its own for."""
        found = defaultdict(list)
        for file in self.files:
            for node in _classes(file):
                if MODEL_CLASS.search(node.name):
                    found[node.name].append(file)
        return found

    def loader(self, name):
        """The code of a model class and its ancestors, and of the other classes in its own file."""
        classes = {node.name: (file, node) for file in self.files for node in _classes(file)}
        file, node = classes[name]
        texts = [ast.unparse(each) for each in _classes(file) if not MODEL_CLASS.search(each.name)]
        pending = [node]
        while pending:
            node = pending.pop()
            texts.append(ast.unparse(node))
            pending += [classes[base][1] for base in map(ast.unparse, node.bases) if base in classes]
        return "\n".join(texts)


def has_dense_head(file):
    calls = [node for node in ast.walk(_tree(file)) if isinstance(node, ast.Call)]
    heads = [ast.unparse(call) for call in calls if getattr(call.func, "id", None) == "ParallelLMHead"]
    return bool(heads) and not any("quant" in head for head in heads)


def expert_names(file):
    """What a model's loader calls the first layer of each expert."""
    return {
        value if isinstance(value, str) else value[0]
        for _, value in _literals(file, re.compile("^ckpt_(gate_proj_name|names)$"))
    }


def dense_layers(file):
    """The names under which a model builds linear layers, but never with the checkpoint's settings."""
    takes_settings = defaultdict(list)
    for node in ast.walk(_tree(file)):
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Attribute):
            if isinstance(call := node.value, ast.Call):
                takes_settings[node.targets[0].attr].append(_takes_settings(call))
    return {name for name, places in takes_settings.items() if not any(places)}


def _takes_settings(call):
    if not LINEAR_CLASS.fullmatch(ast.unparse(call.func).removeprefix("torch.")):
        return True
    values = [*call.args, *(keyword.value for keyword in call.keywords)]
    return any("quant" in ast.unparse(value) for value in values) or any(not keyword.arg for keyword in call.keywords)


@cache
def _tree(file):
    return ast.parse(file.read_bytes())


def _classes(file):
    return [node for node in _tree(file).body if isinstance(node, ast.ClassDef)]


def _literals(file, wanted):
    """The constants that are assigned or passed under a matching name."""
    for node in ast.walk(_tree(file)):
        if isinstance(node, ast.keyword):
            name = node.arg or ""
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
        else:
            continue
        if wanted.search(name):
            try:
                yield name, ast.literal_eval(node.value)
            except ValueError:  # It is computed.
                continue


def _sets_in(name, table):
    if name.endswith("]"):
        return [table]
    if "orig_to_new" in name:
        table = [(fused[0], member) for member, fused in table.items()]
    if isinstance(table, dict):
        return table.values()
    sets = defaultdict(list)
    for fused, member, *_ in table or ():
        sets[fused].append(member)
    return sets.values()
