"""Random graphs of Slices and shape arithmetic, as ONNX text."""

import random
from typing import NamedTuple

I64, I32 = 2**63 - 1, 2**31 - 1
HUGE = [I64, I64, I64 - 1, -I64, -I64 - 1, I32, -I32 - 1, 10**9, -(10**9), 2**31 + 5]
TYPE_CODES = {"float": 1, "float16": 10}
# ONNX's text gives a float16 by its bits.
TWO = {"float": 2, "float16": 16384}
HALF_TENTH = 11878


class Tensor(NamedTuple):
    name: str
    rank: int

    def __str__(self):
        return self.name


def random_graph(seed, *, names="ABC", real="float"):
    """A model with inputs x[A,B], z[C], w[A,3], an integer k and a flag.

    Args:
        names: What A, B and C are called.
        real: The type of the data. With float16, there is math that rounds as well.
    """
    rng = random.Random(seed)
    opset = rng.choice([7, 9, 10, 11, 12, 13, 15, 18, 18, 21])
    model = Model(rng, opset, real)
    scope = Scope(model, [Tensor("x", 2), Tensor("z", 1), Tensor("w", 2)], [], 0)
    scope.sizes += ["k"] * (rng.random() < 0.3)
    scope.grow(rng.randint(3, 12))
    made = [t for t in scope.tensors[3:] if t.name not in scope.used or rng.random() < 0.2]
    outputs = [declare(real, t) for t in made or [scope.add("Neg", "z", rank=1)]]
    outputs += [f"int64[?] {n}" for n in scope.sizes if n != "k" and n not in scope.used]
    ir_version = 3 if opset < 10 and rng.random() < 0.3 else 10
    a, b, c = names
    return (
        f'<ir_version: {ir_version}, opset_import: ["": {opset}, "lab": 1]>\n'
        f"g ({real}[{a},{b}] x, {real}[{c}] z, {real}[{a},3] w, int64[1] k, bool flag) "
        f"=> ({', '.join(outputs)}) {scope.text()}\n" + "\n".join(model.functions)
    )


def declare(dtype, tensor):
    return f"{dtype}[{','.join('?' * tensor.rank)}] {tensor}".replace("[]", "")


class Model:
    def __init__(self, rng, opset, real):
        self.real = real
        self.rng, self.opset, self.count, self.functions = rng, opset, 0, []

    def name(self):
        self.count += 1
        return f"v{self.count}"


class Scope:
    """One graph under construction: float tensors, and int64[1] sizes."""

    def __init__(self, model, tensors, sizes, depth):
        self.model, self.rng, self.opset, self.depth = model, model.rng, model.opset, depth
        self.real = model.real
        self.to_real = f"Cast<to={TYPE_CODES[self.real]}>"
        self.tensors, self.sizes, self.lines, self.used = list(tensors), list(sizes), [], set()

    def text(self):
        return "{\n" + "\n".join(self.lines) + "\n}"

    def emit(self, op, *inputs):
        name = self.model.name()
        self.used.update(map(str, inputs))
        self.lines.append(f"{name} = {op}({', '.join(map(str, inputs))})")
        return name

    def add(self, op, *inputs, rank):
        self.tensors.append(Tensor(self.emit(op, *inputs), rank))
        return self.tensors[-1]

    def ints(self, values, dtype="int64"):
        shape, listed = (f"[{len(values)}]", values) if isinstance(values, list) else ("", [values])
        return self.emit(f"Constant<value={dtype}{shape} {{{', '.join(map(str, listed))}}}>")

    def with_axes(self, op, value, axes):
        if self.opset < 13:
            return self.emit(f"{op}<axes={axes}>", value)
        return self.emit(op, value, self.ints(axes))

    def tensor(self):
        return self.rng.choice(self.tensors[-3:] if self.rng.random() < 0.6 else self.tensors)

    def size(self):
        if self.sizes and self.rng.random() < 0.6:
            return self.rng.choice(self.sizes)
        tensor = self.tensor()
        return self.dim(tensor, self.rng.randrange(tensor.rank))

    def dim(self, tensor, axis):
        way = self.rng.random()
        if self.opset >= 15 and way < 0.3:
            return self.emit(f"Shape<start={axis}, end={axis + 1}>", tensor)
        shape = self.emit("Shape", tensor)
        if way < 0.6:
            return self.emit("Gather", shape, self.ints([axis]))
        return self.with_axes("Unsqueeze", self.emit("Gather", shape, self.ints(axis)), [0])

    def join(self, parts):
        return self.emit("Concat<axis=0>", *parts)

    def grow(self, steps):
        moves = [self.slice] * 6 + [self.arithmetic] * 4 + [self.reshape] * 3
        moves += [self.concat, self.concat, self.broadcast, self.transpose, self.pad, self.reduce]
        if self.opset >= 11:
            moves += [self.count, self.expand, self.choose, self.filter, self.through_floats]
            moves += [self.branch, self.loop, self.function, self.scan] * (self.depth < 2)
        moves += [self.scale] * 8 * (self.real == "float16")
        for _ in range(steps):
            self.rng.choice(moves)()

    def slice(self):
        rng, tensor = self.rng, self.tensor()
        axes = rng.sample(range(tensor.rank), rng.randint(1, min(tensor.rank, 2)))
        narrow = rng.random() < 0.2 and self.opset >= 10
        huge = [n for n in HUGE if not narrow or -I32 - 1 <= n <= I32]

        def bound(chance):
            return (
                rng.choice(huge)
                if rng.random() < chance
                else rng.choice([0, 0, 0, 1, 1, -1, -1, 2, 3, -2, -4])
            )

        starts, ends = [bound(0.2) for _ in axes], [bound(0.75) for _ in axes]
        steps = [rng.choice([1, 1, 1, 1, 2, 3, -1, -1, -2]) for _ in axes]
        for i, step in enumerate(steps):  # mostly keep something
            if abs(ends[i]) > 99 and rng.random() < 0.8 and (ends[i] > 0) != (step > 0):
                ends[i] = rng.choice([n for n in huge if (n > 0) == (step > 0)])
        if self.opset < 10:
            self.add(f"Slice<starts={starts}, ends={ends}, axes={axes}>", tensor, rank=tensor.rank)
            return
        dtype = "int32" if narrow else "int64"

        def operand(values):
            if rng.random() < 0.65:
                return self.ints(values, dtype)
            parts = [
                self.size()
                if rng.random() < 0.4
                else self.with_axes("Unsqueeze", self.ints(n), [0])
                for n in values
            ]
            return self.emit(f"Cast<to={6 if narrow else 7}>", self.join(parts))

        axes = [a - tensor.rank * (self.opset > 10 and rng.random() < 0.3) for a in axes]
        inputs = [operand(starts), operand(ends), self.ints(axes, dtype), self.ints(steps, dtype)]
        self.add("Slice", tensor, *inputs[: rng.choice([2, 3, 4, 4, 4])], rank=tensor.rank)

    def arithmetic(self):
        rng = self.rng
        ops = ["Add", "Sub", "Mul", "Div", "Neg", "Abs"] + ["Mod", "Mod<fmod=1>"] * (
            self.opset >= 10
        )
        op = rng.choice(ops + ["Min", "Max"] * (self.opset >= 12))
        if op in ("Neg", "Abs"):
            result = self.emit(op, self.size())
        elif op.startswith(("Div", "Mod")):
            result = self.emit(op, self.size(), self.ints([rng.choice([1, 2, 3, 4, -2, -3])]))
        else:
            constant = rng.choice(
                [*HUGE[:7], 2**62] if rng.random() < 0.1 else [0, 1, 2, 3, -1, -2]
            )
            pair = [self.size(), self.size() if rng.random() < 0.5 else self.ints([constant])]
            result = self.emit(op, *rng.sample(pair, 2))
        if rng.random() < 0.15:
            result = self.emit("Cast<to=7>", self.emit("Cast<to=6>", result))
        self.sizes.append(result)

    def small(self):
        """A size that is safe to allocate."""
        return self.emit("Mod", self.size(), self.ints([self.rng.choice([3, 5, 16])]))

    def through_floats(self):
        real = self.emit("Cast<to=1>", self.small())
        factor = self.ints([self.rng.choice([0.1, 0.5, 2.0, 3.0])], "float")
        scaled = self.emit(self.rng.choice(["Mul", "Div", "Sub"]), real, factor)
        self.sizes.append(
            self.emit("Cast<to=7>", self.emit(self.rng.choice(["Ceil", "Floor", "Neg"]), scaled))
        )

    def condition(self):
        other = self.size() if self.rng.random() < 0.4 else self.ints([self.rng.randint(-1, 3)])
        found = self.emit(self.rng.choice(["Equal", "Less", "Greater"]), self.size(), other)
        return self.emit("Not", found) if self.rng.random() < 0.2 else found

    def choose(self):
        self.sizes.append(self.emit("Where", self.condition(), self.size(), self.size()))

    def reshape(self):
        rng, tensor = self.rng, self.tensor()
        parts = [self.dim(tensor, axis) for axis in range(tensor.rank)]
        if rng.random() < 0.4:
            rng.shuffle(parts)
        if len(parts) > 1 and rng.random() < 0.4:
            parts[:2] = [self.emit("Mul", *parts[:2])]
        if len(parts) < 3 and rng.random() < 0.4:
            parts.insert(rng.randint(0, len(parts)), self.ints([1]))
        if rng.random() < 0.4:
            parts[rng.randrange(len(parts))] = self.ints([rng.choice([-1, -1, -1, 0])])
        op = "Reshape<allowzero=1>" if self.opset >= 14 and rng.random() < 0.4 else "Reshape"
        self.add(op, tensor, self.join(parts), rank=len(parts))

    def peer(self, tensor):
        return self.rng.choice([other for other in self.tensors if other.rank == tensor.rank])

    def concat(self):
        tensor = self.tensor()
        other = self.peer(tensor) if self.rng.random() < 0.4 else tensor
        # A full operand beside an empty one of another width leaves memory unwritten.
        axis = self.rng.randrange(tensor.rank)
        if other is not tensor and tensor.rank > 1:
            self.sizes.append(
                self.dim(Tensor(self.emit(f"Concat<axis={axis}>", tensor, other), 0), 0)
            )
        else:
            self.add(f"Concat<axis={axis}>", tensor, other, rank=tensor.rank)

    def broadcast(self):
        tensor = self.tensor()
        self.add("Add", tensor, self.peer(tensor), rank=tensor.rank)

    def scale(self):
        tensor = self.tensor()
        self.add("Mul", tensor, self.ints(HALF_TENTH, "float16"), rank=tensor.rank)

    def transpose(self):
        tensor = self.tensor()
        self.add("Transpose", tensor, rank=tensor.rank)

    def reduce(self):
        tensor = self.tensor()
        summed = self.with_axes("ReduceSum", tensor, [self.rng.randrange(tensor.rank)])
        self.tensors.append(Tensor(summed, tensor.rank))

    def pad(self):
        tensor = self.tensor()
        pads = [self.rng.choice([0, 0, 0, 1, 2]) for _ in range(2 * tensor.rank)]
        if self.opset < 11:
            self.add(f"Pad<pads={pads}>", tensor, rank=tensor.rank)
        else:
            self.add(
                "Pad", tensor, self.join([self.ints(pads[1:]), self.small()]), rank=tensor.rank
            )

    def count(self):
        start, limit = (self.with_axes("Squeeze", self.small(), [0]) for _ in range(2))
        numbers = self.emit("Range", start, limit, self.ints(self.rng.choice([1, 1, 2, -1, -3])))
        self.add(self.to_real, numbers, rank=1)

    def expand(self):
        tensor = self.tensor()
        if tensor.rank < 3 and self.rng.random() < 0.5:
            target = self.join([self.small(), self.emit("Shape", tensor)])
            self.add("Expand", tensor, target, rank=tensor.rank + 1)
        else:
            target = self.emit("Shape", tensor)
            fill = f"ConstantOfShape<value={self.real}[1] {{{TWO[self.real]}}}>"
            self.add(fill, target, rank=tensor.rank)

    def filter(self):
        large = self.emit("Greater", self.tensor(), self.ints(TWO[self.real], self.real))
        self.add(self.to_real, self.emit("NonZero", large), rank=2)

    def inner(self, tensors, sizes, rank, *, closed=False):
        """A nested scope, and a result of it with this rank."""
        outer = ([], []) if closed else (self.tensors, self.sizes)
        scope = Scope(self.model, outer[0] + tensors, outer[1] + sizes, self.depth + 1)
        scope.grow(self.rng.randint(1, 4))
        last = [tensor for tensor in scope.tensors if tensor.rank == rank][-1]
        return scope, scope.add("Neg", last, rank=rank)

    def branch(self):
        rank, bodies = self.tensor().rank, []
        for side in ("then", "else"):
            scope, result = self.inner([], [], rank)
            bodies.append(
                f"{side}_branch = {side} () => ({declare(self.real, result)}) {scope.text()}"
            )
        condition = "flag" if self.depth == 0 and self.rng.random() < 0.3 else self.condition()
        self.add(f"If<{', '.join(bodies)}>", condition, rank=rank)

    def loop(self):
        first = self.tensor()
        state, turn, going = (
            Tensor(self.model.name(), first.rank),
            self.model.name(),
            self.model.name(),
        )
        scope, result = self.inner([state], [], first.rank)
        row = scope.emit(self.to_real, scope.size())
        again = scope.emit("Identity", going)
        body = (
            f"body = body (int64 {turn}, bool {going}, {declare(self.real, state)}) => (bool {again}, "
            f"{declare(self.real, result)}, {self.real}[{self.rng.choice('1?')}] {row}) {scope.text()}"
        )
        trips = self.with_axes("Squeeze", self.emit("Mod", self.size(), self.ints([3])), [0])
        start, last, rows = self.ints(1, "bool"), self.model.name(), self.model.name()
        self.lines.append(f"{last}, {rows} = Loop<{body}>({trips}, {start}, {first})")
        self.tensors += [Tensor(rows, 2), Tensor(last, first.rank)]

    def scan(self):
        source = self.rng.choice([t for t in self.tensors if t.rank > 1] or [None])
        if source is not None:
            row = Tensor(self.model.name(), source.rank - 1)
            scope, result = self.inner([row], [], row.rank)
            body = (
                f"body ({declare(self.real, row)}) => ({declare(self.real, result)}) {scope.text()}"
            )
            self.add(f"Scan<num_scan_inputs=1, body = {body}>", source, rank=source.rank)

    def function(self):
        tensor = self.tensor()
        parameter, size, name = (
            Tensor(self.model.name(), tensor.rank),
            self.model.name(),
            self.model.name(),
        )
        scope, result = self.inner([parameter], [size], tensor.rank, closed=True)
        self.model.functions.append(
            f'<domain: "lab", opset_import: ["": {self.opset}, "lab": 1]>\n'
            f"{name} ({parameter}, {size}) => ({result}) {scope.text()}"
        )
        for _ in range(self.rng.randint(1, 2)):
            given = (
                self.size() if self.rng.random() < 0.5 else self.ints([self.rng.choice([1, I64])])
            )
            self.add(f"lab.{name}", self.peer(tensor), given, rank=tensor.rank)
