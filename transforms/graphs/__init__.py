"""What torch.compile, torch.export and linearize need from the transforms, and our graph passes.

NOTE [ Why the compilers are hooked ]
The packages `dynamo`, `inductor` and `export` decorate private functions of the compilers. torch
has public extension points, but each holds only where a user asks for it, and these hooks must hold
for a plain `torch.compile(f)`, on any thread:

- A back end runs only if it is named. `torch.compiler.set_default_backend`, which older releases
  lack, is the user's setting, and `backend="inductor"` bypasses it. A back end also sees nothing
  but the finished graph, so it cannot change what Dynamo traces or where it breaks a graph.
- Inductor's custom passes are entries of its config. Assigning one's own pass replaces ours, and
  in newer releases an entry holds only on the thread that set it. A pass cannot wrap the compiled
  function either.

So our own rewrite has a back end's signature, and one hook puts it in front of Inductor; see
`inductor.backend`. We set no entry of any config, so a user's passes and cache tags work as on
stock. Each hook's docstring adds the reason that is particular to it.
"""
