"""scan, while_loop, cond and map under torch.compile and the transforms, with loops kept rolled.

NOTE [ Rolled loops ]
Dynamo traces a loop's body once (`dynamo.control_flow`), and `bodies` makes a Python function of
that graph. A `Loop` holds this function. The transform of a Loop is a Loop again, whose function is
the same transform of the first one's:

- vmap maps the step, and jvp gives it tangents. A first state may be shared or constant while later
  ones are not, so which states are mapped, or have tangents, is found as a fixed point.
- grad stacks the state before each step. Its backward is a scan in the other direction, whose step
  computes the forward step again and pulls the cotangents through it.

`rules.run` takes a Loop through the levels, innermost first, as the dispatcher does with an
operator. Nothing is traced until the last level is left. So a body runs under the same stack of
transforms as in eager, and meets the same batch rules, formulas and custom Functions.

Below all levels, `programs` traces the step into ATen calls, and `hoisting` moves work out of the
loop. The graph gets one call of the operator `_vmap::loop`. When that call first runs, `lowering`
hands the loop to Inductor as one of torch's own higher-order operators.
"""
