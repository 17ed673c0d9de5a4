"""`hp.compile`: records a step above autograd, and replays it with no dispatch. It knows no framework.

`compiled` keeps a function's recordings and chooses among them by what `state` finds. `recorder` turns one eager call
into a `tape`, a backend's passes rewrite that, and `replay` turns it into Python. A framework supplies a `Frontend`.
"""

from hyper_parallel.capture.frontend import Frontend, Mode, Pass
from hyper_parallel.capture.recorder import Recorder
from hyper_parallel.capture.tape import CallOut, Check, Compute, Glue, Input, Move, Node, Tape
from hyper_parallel.capture.templates import Build, Template, Value, evaluate, substituted, values_in
