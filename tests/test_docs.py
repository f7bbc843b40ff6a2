"""The manual: each page's Python blocks run as one program, api.md matches the package, and links lead somewhere.

A block whose first line begins "# Needs a GPU" is left out on the CPU. A comment after `print(...)` is what some rank
of two prints there, with "..." for anything.
"""

import ast
import contextlib
import ctypes
import enum
import inspect
import io
import re
import sys
from unittest import mock

import pytest
import torch
from markdown_it import MarkdownIt

import pynccl_lite as pl
from pynccl_lite import cuda

from .jobs import ON_EACH_DEVICE
from .programs import ROOT, free_port, python, script

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def program(page, device="cuda"):
    """With every line where it is in the page, so that a traceback points there."""
    text = ""
    for token in tokens(page):
        if token.info.lower().startswith("py") and not (device == "cpu" and token.content.startswith("# Needs a GPU")):
            text += "\n" * (token.map[0] + 1 - text.count("\n")) + token.content
    return text


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


SCRIPTS = [page for page in PAGES if "__main__" in program(page)]  # they start their own ranks
ON_RANKS = [page for page in PAGES if program(page) and page not in SCRIPTS]


def assert_printed(text, output):
    for comment in re.findall(r"^ *print\(.*\)  # (.*)$", text, re.MULTILINE):
        pattern = ".*".join(map(re.escape, comment.split("...")))
        assert re.search(f"^{pattern}$", output, re.MULTILINE), f"expected {comment!r} in:\n{output}"


def run_page(comm, page, folder):
    """As a launcher would, or at one rank with no launcher. Return what it printed, and leave the process as it was."""
    device, port = comm.device, comm.broadcast_json(free_port())
    job = {"RANK": comm.rank, "LOCAL_RANK": device.index or 0, "WORLD_SIZE": comm.world_size}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    attach = pl.Communicator._attach
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        stack.enter_context(torch.random.fork_rng([device.index] if device.type == "cuda" else []))
        output = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        patch.chdir(folder)
        patch.setattr(sys, "excepthook", sys.excepthook)  # torch.distributed replaces it
        patch.setattr(pl.Communicator, "_attach", lambda new, core: attach(new, core) or stack.enter_context(new))
        if device.type == "cpu":
            patch.setattr(cuda, "device_count", lambda: 0)
        if comm.world_size > 1:
            stack.enter_context(mock.patch.dict("os.environ", {name: str(value) for name, value in job.items()}))
        exec(compile(program(page, device.type), page, "exec"), {"__name__": page.stem})
    return output.getvalue()


@pytest.mark.host
@pytest.mark.sizes(1, 2)
@each_of([page for page in ON_RANKS if program(page, "cpu")])
def test_page_on_the_cpu(ranks, page, tmp_path):
    outputs = ranks(run_page, page, tmp_path)
    if len(outputs) == 2:
        assert_printed(program(page, "cpu"), "".join(outputs))


@pytest.mark.gpu
@pytest.mark.sizes(2)
@each_of(ON_RANKS)
def test_page_on_a_gpu(ranks, page, tmp_path):
    assert_printed(program(page), "".join(ranks(run_page, page, tmp_path)))


@ON_EACH_DEVICE
@each_of(SCRIPTS)
def test_page_as_a_script(page, device, tmp_path):
    text, env = program(page, device), {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    assert_printed(text, python(script(tmp_path, text), env=env, cwd=tmp_path).stdout)


def test_the_readme_has_a_program_that_says_what_it_prints():
    assert ROOT / "README.md" in SCRIPTS + ON_RANKS
    pytest.raises(AssertionError, assert_printed, program(ROOT / "README.md"), "")


def public_names():
    """By the name that api.md gives each. An attribute's value is None."""
    modules = {"pl": pl} | {f"pl.{name}": value for name in pl.__all__ if inspect.ismodule(value := getattr(pl, name))}
    names = {f"{path}.{name}": getattr(module, name) for path, module in modules.items() for name in module.__all__}
    classes = {kind.__name__.lower(): kind for kind in (pl.Graph, pl.Mesh, pl.Preemption, pl.Registration)}
    for instance, kind in (classes | {"comm": pl.Communicator}).items():
        nodes = ast.walk(ast.parse(inspect.getsource(kind)))
        used = [node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"]
        for name in {*used, *dir(kind)}:
            if not name.startswith("_"):
                member = getattr(kind, name, None)
                names[f"{instance}.{name}"] = member.__get__(kind) if inspect.isfunction(member) else None
    return names


def parameters(function):
    return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]


def is_called_by_users(value):
    made_for_them = Exception | enum.Enum | ctypes.Structure | pl.Graph | pl.Registration
    return callable(value) and not (inspect.isclass(value) and issubclass(value, made_for_them))


def test_the_reference_has_every_public_name_and_parameter_and_no_other():
    rows = re.findall(r"^\| (`.*?`) \| (.*) \| (.*) \|$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert [names for names, meaning, link in rows if not (meaning.strip() and ".md" in link)] == []
    listed = dict(entry for names, *_ in rows for entry in re.findall(r"`([\w.]+)(\(.*?\))?`", names))
    public = public_names()
    assert set(listed) == set(public)
    for name, signature in listed.items():
        if signature:
            assert parameters(eval(f"lambda {signature[1:-1]}: None")) == parameters(public[name]), name
        elif is_called_by_users(public[name]):
            assert any(listed[alias] for alias in listed if public[alias] is public[name]), f"{name} has no signature"


def is_ours(value):
    return getattr(value, "__module__", "").startswith("pynccl_lite") and (
        inspect.isroutine(value) or inspect.isclass(value)
    )


def test_public_names_say_what_they_take_and_give():
    missing = []
    for name, value in public_names().items():
        if not is_ours(value):
            continue
        text = inspect.cleandoc(value.__doc__ or "")
        if inspect.isclass(value) and inspect.isfunction(value.__init__):
            text += inspect.getdoc(value.__init__) or ""
        wanted = [""]
        if is_called_by_users(value):
            wanted += [f"{each}:" for each, _, _ in parameters(value)]
            if inspect.isroutine(value) and inspect.signature(value).return_annotation is not None:
                wanted.append("Returns:")
        missing += [(name, part) for part in wanted if not (text and part in text.replace("Yields:", "Returns:"))]
    assert not missing, missing


def test_every_class_of_the_core_says_what_it_is_for():
    files = [path for folder in ("comm", "cluster") for path in (ROOT / "pynccl_lite" / folder).rglob("*.py")]
    classes = [
        node for path in files for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ClassDef)
    ]
    assert len(classes) > 50
    assert [node.name for node in classes if not ast.get_docstring(node)] == []


def anchors(page):
    """As GitHub makes them."""
    found = tokens(page)
    titles = [found[index + 1] for index, token in enumerate(found) if token.type == "heading_open"]
    texts = ("".join(part.content for part in title.children) for title in titles)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts}


@each_of(PAGES)
def test_relative_links_resolve(page):
    links = [part.attrs.get("href") or part.attrs.get("src") for token in tokens(page) for part in token.children or ()]
    for link in filter(None, links):
        if not re.match(r"\w+:", link):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link
