"""Entry-wise functions and their derivatives, as small expressions that know no framework.

A front end traces a user's function to a `Function`. Operations carry that as text, a kernel is compiled from the text,
and the plain versions evaluate it with their framework's own steps.

- terms.py builds expressions, and simplifies them as it does.
- function.py has the function with its derivative, and evaluates both.
- text.py writes and reads a function.
- activations.py has the named activations, and the gating.
"""
