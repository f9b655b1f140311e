"""What a server's source says of its models. The source is parsed, and never run."""

import ast
import re
from collections import defaultdict
from functools import lru_cache

FUSING_TABLES = re.compile("packed_modules_mapping|stacked_params_mapping|orig_to_new_stacked")
MODEL_CLASS = re.compile("For(CausalLM|ConditionalGeneration)$")
LINEAR_CLASS = re.compile(r"(nn\.)?(Replicated|Gate|\w+Parallel)?Linear")


class Source:
    """`package` is the folder of vllm or of sglang."""

    def __init__(self, package):
        self.package = package
        folders = ("model_executor/models", "models", "srt/models")
        self.files = sorted(file for folder in folders for file in (package / folder).rglob("*.py"))
        self.classes = defaultdict(list)
        for file in self.files:
            for name in re.findall(r"^class (\w+)", file.read_text(encoding="utf-8"), re.MULTILINE):
                self.classes[name].append(file)

    def fused_sets(self):
        """The layers that it loads into one, with the files that say so."""
        found = defaultdict(set)
        for file in (file for file in self.files if FUSING_TABLES.search(file.read_text(encoding="utf-8"))):
            for name, table in _literals(file, FUSING_TABLES):
                for members in _sets_in(name, table):
                    if len(members) > 1 and all(isinstance(member, str) for member in members):
                        found[tuple(member.strip(".") for member in members)].add(file.stem)
        return found

    def architectures(self):
        """The files of each model class that it has code of its own for."""
        return {name: files for name, files in self.classes.items() if MODEL_CLASS.search(name)}

    def loader(self, name):
        """The code of a model class, of its ancestors, and of the classes that it uses from its own file."""
        texts = {}
        pending = [name]
        while pending:
            name = pending.pop()
            if name in self.classes and name not in texts:
                neighbours = {node.name: node for node in ast.walk(_tree(self.classes[name][-1])) if _is_class(node)}
                texts[name] = ast.unparse(neighbours[name])
                pending += map(ast.unparse, neighbours[name].bases)
                pending += (other for other in neighbours if f"{other}(" in texts[name])
        return "\n".join(texts.values())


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


@lru_cache(maxsize=8)
def _tree(file):
    return ast.parse(file.read_bytes())


def _is_class(node):
    return isinstance(node, ast.ClassDef)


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
