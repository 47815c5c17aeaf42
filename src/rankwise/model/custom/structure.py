"""Finding the blocks of any model, and what each of its weights is for."""

from torch import nn

from rankwise.model.trainable import Role

LISTS = (nn.ModuleList, nn.Sequential)


def find_blocks(module: nn.Module, prefix: str = "") -> list[str]:
    """Return the paths of the blocks: the outermost members of a list that have layers of their own."""
    blocks = []
    for name, child in module.named_children():
        if isinstance(module, LISTS) and _is_block(child):
            blocks.append(prefix + name)
        else:
            blocks += find_blocks(child, f"{prefix}{name}.")
    return blocks


def find_roles(model: nn.Module) -> dict[str, Role]:
    """Return the role of each parameter, by its name."""
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    hidden = _find_hidden_parameters(model)
    roles = {}
    for name, parameter in model.named_parameters():
        long_dimensions = [size for size in parameter.shape if size > 1]
        if parameter in embeddings:
            roles[name] = Role.EMBEDDING
        elif len(long_dimensions) < 2:
            roles[name] = Role.VECTOR
        elif parameter in hidden and parameter.ndim == 2:
            roles[name] = Role.HIDDEN_MATRIX
        else:
            roles[name] = Role.OTHER_MATRIX
    return roles


def _is_block(module: nn.Module) -> bool:
    return any(list(child.parameters()) for child in module.children())


def _find_hidden_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Return the parameters of the blocks. Without blocks, return those of all linear layers but the last, the head."""
    modules = [model.get_submodule(path) for path in find_blocks(model)]
    if not modules:
        modules += [module for module in model.modules() if isinstance(module, nn.Linear)][:-1]
    return {parameter for module in modules for parameter in module.parameters()}
