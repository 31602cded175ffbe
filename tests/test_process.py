from tests.commands import python

REPORT = "import gc; print(gc.isenabled(), gc.get_freeze_count() > 0)"


def test_our_own_process_freezes_its_imports_and_goes_on_collecting():
    done = python(
        "-c", f"from lightning_reg.cli import main; main(['predict', 'none', 'x', '--out', 'p.csv']); {REPORT}"
    )
    assert done.stdout.split() == ["True", "True"]


def test_a_users_process_is_left_alone_and_tables_need_no_image_kernels():
    uses = "import sys, lightning_reg as reg; reg.TabularDataModule; reg.run; from lightning_reg.core.process import *"
    done = python("-c", f"{uses}; start_quickly(); {REPORT}; print('numba' in sys.modules)")
    assert done.stdout.split() == ["True", "False", "False"]
