"""Writing a short working model, optimizer or loss for the user to edit."""

from pathlib import Path

from rankwise.core.user_code import CodeSpec
from rankwise.errors import UserError, suggest

TEMPLATES_FOLDER = Path(__file__).parent / "templates"
# For each kind of file, the setting that takes it, and the name that the file defines.
TEMPLATES = {
    "model": ("model.code", "Model"),
    "optimizer": ("optim.code", "Optimizer"),
    "loss": ("train.loss", "loss"),
}


def write_template(kind: str, file: Path) -> dict[str, str]:
    """Write a new file, and return the setting that makes a run use it."""
    if kind not in TEMPLATES:
        raise UserError(f"There is no template for {kind!r}. {suggest(kind, TEMPLATES)}")
    if file.suffix != ".py":
        raise UserError(f"{file} is not the name of a Python file. Give a name that ends in .py, such as my_{kind}.py.")
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        with file.open("xb") as stream:
            stream.write((TEMPLATES_FOLDER / f"{kind}.py").read_bytes())
    except FileExistsError:
        raise UserError(f"{file} exists already, and rankwise does not overwrite it. Give another name.") from None
    key, name = TEMPLATES[kind]
    return {key: str(CodeSpec(str(file), name))}
