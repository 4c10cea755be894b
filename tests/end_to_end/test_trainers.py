"""Training frameworks run their own loops around compiled steps, and end as in eager."""

import pytest
import torch
from torch import nn

import aotmod
from helpers import close, compile, counts, is_fused

pytestmark = pytest.mark.exhaustive


@pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")
def test_lightnings_training_step_compiles_whole_with_its_log(tmp_path):
    lightning = pytest.importorskip("lightning")

    def fit(compile):
        class Regressor(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

            @compile
            def training_step(self, batch, index):
                loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
                self.log("loss", loss, on_step=True, on_epoch=True, prog_bar=True)
                return loss

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters(), 0.01)

        torch.manual_seed(0)
        model, rows = Regressor(), torch.utils.data.TensorDataset(torch.randn(64, 4), torch.randn(64, 1))
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        trainer = lightning.Trainer(max_epochs=4, accelerator="cpu", default_root_dir=tmp_path, **quiet)
        trainer.fit(model, torch.utils.data.DataLoader(rows, 8))
        return Regressor.training_step, (model.state_dict(), dict(trainer.callback_metrics))

    step, got = fit(compile)
    close(got, fit(lambda step: step)[1])
    assert counts()[0] <= 6 and is_fused(step)


@pytest.mark.parametrize("whole", [True, False])
def test_sac_trains_with_its_policy_and_critics_compiled(whole):
    baselines = pytest.importorskip("stable_baselines3")

    def learn(compiled):
        options = dict(learning_starts=20, batch_size=16, buffer_size=100, policy_kwargs={"net_arch": [16, 16]})
        agent = baselines.SAC("MlpPolicy", "Pendulum-v1", seed=0, device="cpu", **options)
        if compiled and whole:  # with the replay buffer's NumPy, three optimizers and the target's update
            agent.train = compile(agent.train)
        elif compiled:
            aotmod.compile_layers(agent.policy, select=(type(agent.actor), type(agent.critic)))
        agent.learn(28)
        losses = {name: float(value) for name, value in agent.logger.name_to_value.items()}
        return agent, (agent.policy.state_dict(), agent.log_ent_coef, losses)

    (agent, got), (_, wanted) = learn(True), learn(False)
    close(got, wanted, 1e-3)
    assert (
        "train/critic_loss" in got[2]
        and counts()[0] <= (2 if whole else 10)
        and is_fused(agent.train if whole else agent.policy)
    )
