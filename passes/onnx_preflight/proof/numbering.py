"""The walk that gives each value of a model its term."""

from __future__ import annotations

import abc
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from onnx_preflight.analysis import Analysis, Fact, Inference
from onnx_preflight.graph import (
    RANDOM_OPS,
    constant_tensor,
    is_fixed_initializer,
    is_op,
    live_nodes,
    opset_versions,
    subgraphs,
)
from onnx_preflight.proof.contents import Contents
from onnx_preflight.proof.forms import form_of, later_output
from onnx_preflight.proof.op_forms import retyped_forms
from onnx_preflight.proof.op_forms.layout_forms import RESHAPE
from onnx_preflight.proof.signatures import head_of, loads
from onnx_preflight.proof.steps import Application, NormalForm, ProofStep, Safety
from onnx_preflight.proof.table import Table
from onnx_preflight.proof.terms import Head, Scope, Term
from onnx_preflight.targets import STAND_INS, spelled_for

_Operands = tuple[Term | None, ...]


class Numbering(abc.ABC):
    """The terms of one model's values.

    Attributes:
        terms: By value, in the order of the nodes.
        computations: By node, for those that an output needs and that have no subgraph.
        unproven: The nodes that are not shown to run wherever A does.
    """

    # Whether to compute a large constant again for a node that repeats an earlier one. That is
    # of no use in B: a node that B shares with A was not folded.
    _computes_repeats = False

    def __init__(self, model: ir.Model, table: Table, facts: Analysis) -> None:
        self.terms: dict[ir.Value, Term] = {}
        self.computations: dict[ir.Node, Application] = {}
        self.unproven: list[ir.Node] = []
        self._model, self._table, self._facts = model, table, facts
        self._overlay = facts.overlay()
        self._opsets = opset_versions(model.graph)
        self._live = live_nodes(model)
        self._maybe_empty_loops = set(facts.maybe_empty_loops)
        self._occurrences: Counter[Hashable] = Counter()

    def run(self) -> None:
        graph, root = self._model.graph, self._table.root
        for value in graph.inputs:
            if not is_fixed_initializer(value, self._model):
                self._define(value, Application(Head("input", value.name), ()), root)
        self._walk(graph, root)

    @abc.abstractmethod
    def _infer(self, node: ir.Node, operands: _Operands) -> Inference:
        """What holds for the outputs of a node without subgraphs."""

    @abc.abstractmethod
    def _fact(self, value: ir.Value) -> Fact:
        """What holds for a graph's input, or for the output of a node with subgraphs."""

    @abc.abstractmethod
    def _is_sure_to_run(self, step: ProofStep, runs: Safety) -> bool:
        """Whether a node that is met for the first time loads and runs wherever A does."""

    def _op(self, node: ir.Node, operands: _Operands) -> tuple[Head, _Operands]:
        return head_of(node, self._opsets), operands

    def _assign(self, value: ir.Value, term: Term) -> None:
        self.terms[value] = term

    def _apply_rule(self, node: ir.Node, operands: _Operands) -> Inference:
        omitted = (None,) * (len(node.inputs) - len(operands))
        return self._overlay.infer(node, _facts_of(operands + omitted), self._opsets)

    def _walk(self, graph: ir.Graph, scope: Scope) -> list[Term]:
        for value in graph.initializers.values():
            if is_fixed_initializer(value, self._model) and value.const_value is not None:
                self._assign(value, self._table.stored(value.const_value))
        for node in graph:
            # A runtime may skip a node that no output needs, so it does not show that its op runs.
            self._visit(node, scope if node in self._live else scope.child("unused"))
        return [self._term(value) for value in graph.outputs]

    def _term(self, value: ir.Value) -> Term:
        if value not in self.terms:  # a weight without data, or an undefined value: equal to none
            self.terms[value] = Term(Head("undefined"), (), self._fact(value))
        return self.terms[value]

    def _visit(self, node: ir.Node, scope: Scope) -> None:
        operands = _without_omitted([None if v is None else self._term(v) for v in node.inputs])
        if (tensor := constant_tensor(node)) is not None:
            self._assign(node.outputs[0], self._table.stored(tensor))
        elif is_op(node, "If") and operands and operands[0] is not None:
            self._branch(node, operands[0], scope)
        elif bodies := subgraphs(node):
            self._iterate(node, operands, bodies, scope)
        else:
            self._apply(node, operands, scope)

    def _apply(self, node: ir.Node, operands: _Operands, scope: Scope) -> None:
        infer = partial(self._infer, node, operands)
        head, spelled_operands = self._op(node, operands)
        if node in self._live:
            self.computations[node] = Application(head, spelled_operands)
        is_foreign = node.domain != "" and (node.domain, node.op_type) not in STAND_INS
        if is_foreign or node.op_type in RANDOM_OPS:
            head = self._counted(head, operands, scope)
        key = "node", head, spelled_operands
        results = scope.get(key)
        step = ProofStep(node, head, spelled_operands, scope, self._table, infer)
        is_new = not results
        if is_new:
            results = self._results(step)
            scope.put(key, *results)
        if results and (is_new or self._computes_repeats):
            self._table.computed.keep(results[0], node.outputs[0], lambda: step.array)
        self._table.computed.release(operands)
        for value, term in zip(node.outputs, results):
            self._assign(value, term)

    def _counted(self, head: Head, operands: _Operands, scope: Scope) -> Head:
        """The head of a node that may differ from an equal one, as two random draws do.

        The first such node of B stands for the first of A, the second for the second, and so on.
        """
        self._occurrences[head, operands, scope] += 1
        return Head(head.kind, (head.details, scope, self._occurrences[head, operands, scope]))

    def _results(self, step: ProofStep) -> tuple[Term, ...]:
        """The outputs of a node that is met for the first time."""
        if not step.node.outputs:
            self.unproven.append(step.node)
            return ()
        value, runs = self._form(step)
        if isinstance(value, Application):
            first = step.scope.find(value[:2])
            if first is not None and runs is Safety.IF_A_COMPUTES_IT:
                runs = Safety.ALWAYS
            first = first or self._place(value, value.fact or step.result, step.scope)
        else:
            first = self._table.constant(value) if isinstance(value, Contents) else value
        if not self._is_sure_to_run(step, runs):
            self.unproven.append(step.node)
        others = [
            step.term(later_output(step, index), step.inference.outputs[index])
            for index in range(1, len(step.node.outputs))
        ]
        return first, *others

    def _form(self, step: ProofStep) -> NormalForm:
        return form_of(step)

    def _place(self, new: Application, fact: Fact, scope: Scope) -> Term:
        term = self._table.made(new.head, new.operands, fact)
        scope.put(new[:2], term)
        if new.head.kind == RESHAPE:
            key = RESHAPE, new.operands[0]
            scope.put(key, *scope.get(key), term)
        return term

    def _define(self, value: ir.Value, made: Application, scope: Scope) -> bool:
        """Give a value its term, and say whether that was there already."""
        known = scope.find(made[:2])
        self._assign(value, known or self._place(made, self._fact(value), scope))
        return known is not None

    def _branch(self, node: ir.Node, condition: Term, scope: Scope) -> None:
        branches = [node.attributes[name].as_graph() for name in ("then_branch", "else_branch")]
        if constant := condition.fact.constant:
            taken, other = branches if constant[0] else branches[::-1]
            # The other branch never runs, but a fault in it could stop the model from loading.
            self._walk(other, scope.child("not taken"))
            for value, term in zip(node.outputs, self._walk(taken, scope)):
                self._assign(value, term)
            return
        if condition.fact.count != 1 and not scope.get(("is a condition", condition)):
            self.unproven.append(node)
            scope.put(("is a condition", condition), condition)
        sides = [
            self._walk(branch, scope.child((condition, i))) for i, branch in enumerate(branches)
        ]
        for value, then, otherwise in zip(node.outputs, *sides):
            self._define(value, Application(Head("If"), (condition, then, otherwise)), scope)

    def _iterate(
        self, node: ir.Node, operands: _Operands, bodies: Sequence[ir.Graph], scope: Scope
    ) -> None:
        """A Loop, a Scan, or any other node with a body.

        The argument is by induction. The two bodies get the same terms for their inputs. If they
        then give the same terms, each iteration of B starts as that of A does.
        """
        head = self._counted(self._op(node, operands)[0], operands, scope)
        results: list[Term] = []
        for number, body in enumerate(bodies):
            inner = scope.child((head, operands, number))
            for index, value in enumerate(body.inputs):
                # A Loop gives its counter and its condition the rank that the body declares.
                rank = _stated_rank(value) if is_op(node, "Loop") and index < 2 else None
                made = Application(Head("body input", (head, number, index, rank)), operands)
                self._define(value, made, inner)
            results += self._walk(body, inner)
        empty = self._shapes_if_never_run(node, (head, operands), scope)
        known = [
            self._define(
                value,
                Application(Head(head.kind, (head.details, index, empty)), (*operands, *results)),
                scope,
            )
            for index, value in enumerate(node.outputs)
        ]
        if not known or not all(known):
            self.unproven.append(node)

    def _shapes_if_never_run(self, node: ir.Node, loop: Hashable, scope: Scope) -> Hashable:
        """What decides a Loop's scan outputs after no iteration, where A may run none.

        ONNX Runtime gives them the dims that it can infer, and 0 for the rest. If it may infer a
        dim that the body does not state, the result is a new object, which equals no other Loop's.
        """
        if node in self._maybe_empty_loops:
            scope.put(("may not run", loop), Term(Head("may not run"), (), Fact()))
        if not scope.get(("may not run", loop)):
            return None
        shapes = []
        for value in node.attributes["body"].as_graph().outputs[len(node.inputs) - 1 :]:
            proven = self._term(value).fact.dims
            if value.shape is None or proven is None:
                return object()
            stated = _numbers(value.shape.dims)
            if any(dim is not None and dim != said for dim, said in zip(_numbers(proven), stated)):
                return object()
            shapes.append(stated)
        return tuple(shapes)


class OriginalNumbering(Numbering):
    """A's terms, with the facts of its analysis."""

    _computes_repeats = True

    def __init__(
        self, model: ir.Model, table: Table, facts: Analysis, opsets_of_b: Mapping[str, int]
    ) -> None:
        super().__init__(model, table, facts)
        self._opsets_of_b = opsets_of_b

    def _op(self, node: ir.Node, operands: _Operands) -> tuple[Head, _Operands]:
        """Where B has an older opset, the node as that writes it, if it keeps its meaning there."""
        opset = self._opsets.get(node.domain, 1)
        older = self._opsets_of_b.get(node.domain, opset)
        spelling = spelled_for(node, self._facts, opset, older) if older < opset else None
        if spelling is None:
            return super()._op(node, operands)
        head = head_of(node, self._opsets_of_b, spelling)
        return head, _without_omitted(operands[: spelling.input_count])

    def _infer(self, node: ir.Node, operands: _Operands) -> Inference:
        # The analysis gave a size a new symbol before it knew what later nodes require. Now the
        # rule may have an expression for that size.
        sizes, facts = self._table.sizes, [self._facts[value] for value in node.outputs]
        if node in self._live and any(map(sizes.has_new_symbols, facts)):
            for fact, again in zip(facts, self._apply_rule(node, operands).outputs):
                sizes.identify(fact, again)
        # Forms compare the operands with terms, whose facts have the merged symbols.
        is_renamed = any(self._fact(v) != self._facts[v] for v in node.inputs if v is not None)
        call = self._apply_rule(node, operands).call if is_renamed else self._facts.call(node)
        facts = [self._fact(value) for value in node.outputs]
        return Inference(facts, facts, [], call)

    def _fact(self, value: ir.Value) -> Fact:
        return self._table.sizes.merged(self._facts[value])

    def _is_sure_to_run(self, step: ProofStep, runs: Safety) -> bool:
        self._table.kernels.add((step.head, step.dtypes))
        return True

    def _assign(self, value: ir.Value, term: Term) -> None:
        super()._assign(value, term)
        node = value.producer()
        if node is None or node in self._live:
            self._table.sizes.identify(self._facts[value], term.fact)
        self._table.sizes.note(self._facts[value])


class RewriteNumbering(Numbering):
    """B's terms. B is never analyzed whole, since that would take for granted that it runs."""

    def _infer(self, node: ir.Node, operands: _Operands) -> Inference:
        return self._apply_rule(node, operands)

    def _fact(self, value: ir.Value) -> Fact:
        return Fact()

    def _is_sure_to_run(self, step: ProofStep, runs: Safety) -> bool:
        if runs is not Safety.ALWAYS:
            return False
        if (step.head, step.dtypes) not in self._table.kernels:
            if not loads(step.node, self._opsets, step.dtypes):
                return False
            self._table.kernels.add((step.head, step.dtypes))
        return True

    def _form(self, step: ProofStep) -> NormalForm:
        """The step's own form. If A lacks that, the same step in another integer type is tried."""
        form = form_of(step)
        if not isinstance(form.value, Application) or step.scope.find(form.value[:2]):
            return form
        if carried := retyped_forms.widened(step):
            return carried
        for operands in retyped_forms.other_operands(step):
            twin = replace(step, operands=operands, infer=partial(self._infer, step.node, operands))
            if result := self._sure_result(twin):
                return retyped_forms.from_twin(step, twin, result) or form
        return form

    def _sure_result(self, step: ProofStep) -> Term | None:
        """The result of an imagined step, if it is sure to run."""
        if as_written := step.scope.find(("node", step.head, step.operands)):
            return as_written
        value, runs = form_of(step)
        known = step.scope.find(value[:2]) if isinstance(value, Application) else None
        if runs is Safety.UNPROVEN or (runs is Safety.IF_A_COMPUTES_IT and known is None):
            return None
        if isinstance(value, Application):
            return known or self._place(value, value.fact or step.result, step.scope)
        return self._table.constant(value) if isinstance(value, Contents) else value


def _without_omitted(operands: Sequence[Term | None]) -> _Operands:
    """Without those that are omitted at the end."""
    kept = list(operands)
    while kept and kept[-1] is None:
        kept.pop()
    return tuple(kept)


def _facts_of(operands: _Operands) -> list[Fact | None]:
    return [None if term is None else term.fact for term in operands]


def _stated_rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def _numbers(dims: Sequence[object]) -> tuple[int | None, ...]:
    return tuple(dim if isinstance(dim, int) and dim >= 0 else None for dim in dims)
