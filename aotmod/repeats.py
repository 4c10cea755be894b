"""Finds the modules that a model repeats."""

from torch import nn

STACKS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
MANY = 64  # a small module is worth a call of its own only if containers hold this many of its kind
# A call costs a convolutional layer two changes of layout, so a few are inlined, if the model is sure to fit one graph.
FEW_CONVOLUTIONAL, SMALL_MODEL = 5, 300  # layers of one kind, and modules
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def is_callable_layer(module: nn.Module) -> bool:
    return module.__class__.forward is not nn.Module.forward


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def is_torchs_leaf(module: nn.Module) -> bool:
    """Tell whether it is a ``torch.nn`` module with no children, such as a Linear: one operator, or little more."""
    return not module._modules and module.__class__.__module__.startswith("torch.nn.")


class Kinds:
    """Numbers the kinds of modules. Those of one kind agree in class, weight shapes and the kinds of their children."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[object, ...], int] = {}
        self._kinds: dict[int, int] = {}  # by the id of a module
        self._sizes: list[int] = []  # by kind: how many modules one is made of
        self._is_stage: dict[int, bool] = {}

    def __contains__(self, module: nn.Module) -> bool:
        return id(module) in self._kinds

    def of(self, module: nn.Module) -> int:
        if id(module) not in self._kinds:
            self._kinds[id(module)] = 0  # in case it is its own descendant
            weights = (weight for weight in module._parameters.values() if weight is not None)
            shapes = tuple(None if nn.parameter.is_lazy(weight) else weight.shape for weight in weights)
            children = tuple(map(self.of, module.children()))
            if (key := (id(module.__class__), shapes, children)) not in self._numbers:
                self._numbers[key] = len(self._sizes)
                self._sizes.append(1 + sum(self._sizes[kind] for kind in children if self._sizes))
            self._kinds[id(module)] = self._numbers[key]
        return self._kinds[id(module)]

    def size(self, module: nn.Module) -> int:
        return self._sizes[self.of(module)]

    def repeated(self, root: nn.Module) -> list[nn.Module]:
        """Return the outermost descendants whose kind recurs. For a stage, return the layers inside it instead."""
        stacked: set[int] = set()
        groups: dict[int, list[nn.Module]] = {}
        for module in root.modules():
            stacked.update(map(id, module.children()) if isinstance(module, STACKS) else ())
            group = groups.setdefault(self.of(module), [])
            if module is not root and is_callable_layer(module):
                group.append(module)
        found: list[nn.Module] = []
        covered: set[int] = set()
        for kind in sorted(groups, key=self._sizes.__getitem__, reverse=True):
            group = [module for module in groups[kind] if id(module) not in covered]
            if group[1:] and self._is_worth_a_call(group, sum(id(module) in stacked for module in group)):
                found += group
                covered.update(id(inner) for module in group for inner in module.modules())
        return found

    def _is_worth_a_call(self, group: list[nn.Module], stacked: int) -> bool:
        if is_torchs_leaf(group[0]) or not has_weights(group[0]):
            return stacked >= MANY
        is_few = len(group) <= FEW_CONVOLUTIONAL and max(self._sizes) <= SMALL_MODEL
        if is_few and any(isinstance(inner, CONVOLUTIONS) for inner in group[0].modules()):
            return False
        return (stacked > 1 or (len(group) > 2 and self.size(group[0]) > 2)) and not self.is_stage(group[0])

    def is_stage(self, module: nn.Module) -> bool:
        """Tell whether a module is mostly made of layers that repeat."""
        if (kind := self.of(module)) not in self._is_stage:
            self._is_stage[kind] = False
            self._is_stage[kind] = 2 * sum(map(self.size, self.repeated(module))) > self.size(module)
        return self._is_stage[kind]


def layer_kind(module: nn.Module) -> object:
    """Return a coarser key than ``Kinds.of``: the class, and for a Sequential the keys of its children too."""
    return (module.__class__, *map(layer_kind, module)) if isinstance(module, nn.Sequential) else module.__class__
