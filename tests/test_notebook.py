"""Runs and studies from the cells of a real Jupyter kernel."""

import sys
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

from tests.commands import environment, image_folder, table_file

OWN_MODULE = """
import lightning as L, torch
from torch.nn import functional as F

class Mine(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 2)

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)

x = torch.randn(64, 4)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long()), 16)
"""
TABLE = ["data.path=t.csv", "data.target=kind", "trainer.accelerator=cpu"]


@pytest.fixture
def kernel(tmp_path):
    folders = dict.fromkeys(("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"), str(tmp_path / "jupyter"))
    manager, client = start_new_kernel(startup_timeout=120, env=environment(**folders), cwd=tmp_path)
    cell(client, "import lightning_reg as reg")
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def cell(client, code, on_text=lambda text: None):
    """Run it, and return what it printed, or its error."""
    texts = []

    def collect(message):
        texts.append(message["content"].get("text", ""))
        on_text(texts[-1])

    reply = client.execute_interactive(code, timeout=400, output_hook=collect)["content"]
    return "".join(texts) if reply["status"] == "ok" else f"{reply['ename']}: {reply['evalue']}"


def test_runs_and_parallel_studies_work_from_cells(kernel):
    _, client = kernel
    table_file("t.csv")
    image_folder("photos")
    small = ["data.path=photos", "data.image_size=8", "data.num_workers=1", "trainer.max_epochs=2", "out=run"]
    assert "epochs: 2" in cell(client, f"print('epochs:', reg.run('image', {small}).summary['epochs'])")
    assert "answers: 36" in cell(client, "print('answers:', len(reg.load('run').predict('photos')))")
    recipe = {"extends": "tabular", "data": {"path": "t.csv", "target": "kind"}, "trainer": {"max_epochs": 1}}
    assert "Best: " in cell(client, f"print(reg.tune({recipe}, {{'optimizer.lr': [0.01, 0.1]}}, refine=False, jobs=2))")
    cell(client, OWN_MODULE)
    own = "{'regularize': [reg.EMA()], 'trainer': {'max_epochs': 2}}, module=Mine, data=(loader, loader)"
    printed = cell(client, f"print(reg.ablate({own}, metric='val_loss', seeds=2, jobs=2, out='own'))")
    assert "without ema" in printed, printed
    assert len(list(Path("own/trials").glob("*.json"))) == 4


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can fork a kernel")
def test_a_run_in_two_processes_works_from_a_cell(kernel):
    table_file("t.csv")
    settings = [*TABLE, "trainer.max_epochs=2", "trainer.devices=2"]
    code = f"print('processes:', reg.run('tabular', {settings}).summary['processes'])"
    assert "processes: 2" in cell(kernel[1], code)


def test_the_stop_button_ends_the_run_and_not_the_kernel(kernel):
    manager, client = kernel
    table_file("t.csv")
    Path("button.py").write_text(
        "import lightning as L, time\n"
        "class Wait(L.Callback):\n"
        "    def on_train_epoch_start(self, trainer, module):\n"
        "        if trainer.current_epoch == 1 and not trainer.ckpt_path:\n"
        "            print('waiting', flush=True)\n"
        "            [time.sleep(0.1) for _ in range(3000)]\n"
    )
    settings = [*TABLE, "trainer.max_epochs=3", "regularize.wait.class_path=button.Wait", "out=run"]
    said = cell(
        client, f"reg.run('tabular', {settings})", lambda text: "waiting" in text and manager.interrupt_kernel()
    )
    assert said.startswith("RunError: Stopped.")
    assert "epochs: 3" in cell(client, "print('epochs:', reg.run(None, ['resume=run']).summary['epochs'])")
