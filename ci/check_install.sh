#!/usr/bin/env bash
# Installs the committed tree outside the checkout, as a user would, and runs it. Needs a package index and Hugging Face.
#   1. From a built wheel with no extras: the NumPy framework and `show`, on NumPy 2.
#   2. From that wheel, and then from a local git URL, with the extra [demo]: the demo.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
"${PYTHON:-python3}" -m venv env
export PATH="$work/env/bin:$PATH"

git clone -q "$repository" source
pip wheel -q --no-deps -w dist ./source
wheel=$(echo dist/*.whl)
pip install -q "$wheel" "numpy>=2"
hyper-parallel show --mesh dp=2,tp=3 --shape 5,7 --layout dp,tp --to tp,None
python - <<'PYTHON'
import numpy as np
import hyper_parallel as hp

assert np.__version__.startswith("2.") and "site-packages" in hp.__file__
x = np.arange(35.0).reshape(5, 7)
print(hp.verify(lambda x: np.take(np.exp(-x) @ x.mT, [4, 0], axis=1).sum(0), x, limit=100))
PYTHON

check_demo() {
    hyper-parallel demo --json "$@" | python -c '
import json, sys
result = json.load(sys.stdin)
assert result["tokens"] == [339, 338, 257, 1263, 3290, 13] + [198] * 6 and abs(result["loss"] - 6.8107) < 1e-3, result
print(repr(result["text"]))'
}
pip install -q "${wheel}[demo]"
check_demo --mesh tp=2 --processes
pip uninstall -q -y hyper_parallel
pip install -q "git+file://$repository"  # the extra's packages are still there
check_demo
echo "Both installations work."
