"""Small models from research libraries train for a few steps against eager, with each step compiled whole."""

import pytest
import torch

import aotmod
from helpers import close, compile, counts, is_fused

pytestmark = pytest.mark.exhaustive

STEPS = 4


def train(make, loss, batches, traces=2):
    """Train two equal models, one by a compiled step. The first step makes Adam's state, and so has its own trace."""
    found = []
    for wrap in (compile, lambda step: step):
        torch.manual_seed(0)
        model = make()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-3)

        def step(*batch, model=model, optimizer=optimizer):
            optimizer.zero_grad()
            (value := loss(model, *batch)).backward()
            optimizer.step()
            return value.detach()

        step = wrap(step)
        found.append((step, [step(*batch) for batch in batches], model))
    (step, losses, model), (_, eager_losses, eager) = found
    close(losses, eager_losses, 1e-3)
    close(model.state_dict(), eager.state_dict(), 1e-3)
    assert counts()[0] <= traces and aotmod.explain(step).variants and not aotmod.explain(step).fallbacks
    return model


def kernel_model(gpytorch, base, kernel, *args):
    class Model(base):
        def __init__(self):
            super().__init__(*(arg(self) if type(arg) is type(kernel_model) else arg for arg in args))
            self.mean, self.kernel = gpytorch.means.ConstantMean(), gpytorch.kernels.ScaleKernel(kernel)

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    return Model()


def test_gpytorch_exact():
    gpytorch = pytest.importorskip("gpytorch")
    x = torch.linspace(0, 1, 20)
    y = x.sin() + 0.1 * torch.randn(20)

    def make():
        likelihood = gpytorch.likelihoods.GaussianLikelihood()
        model = kernel_model(gpytorch, gpytorch.models.ExactGP, gpytorch.kernels.RBFKernel(), x, y, likelihood)
        return gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)

    model = train(make, lambda objective: -objective(objective.model(x), y), [()] * STEPS).model.eval()

    @torch.no_grad()
    def predict(x):
        found = model.likelihood(model(x))
        return found.mean, found.variance

    compiled = compile(predict)
    for points in torch.rand(3, 7):
        close(compiled(points), predict(points))
    assert is_fused(compiled) and counts()[0] <= 4


def test_gpytorch_variational():
    gpytorch = pytest.importorskip("gpytorch")

    def strategy(model):
        distribution = gpytorch.variational.CholeskyVariationalDistribution(5)
        return gpytorch.variational.VariationalStrategy(model, torch.randn(5, 2), distribution)

    def make():
        model = kernel_model(gpytorch, gpytorch.models.ApproximateGP, gpytorch.kernels.MaternKernel(), strategy)
        return gpytorch.mlls.VariationalELBO(gpytorch.likelihoods.GaussianLikelihood(), model, 64)

    train(make, lambda bound, x: -bound(bound.model(x), x.sum(1)), torch.randn(STEPS, 1, 16, 2), traces=3)


@pytest.mark.parametrize("name", ["MAF", "NSF", "NICE"])
def test_zuko(name):
    zuko = pytest.importorskip("zuko")
    batches = [(torch.randn(16, 3), torch.randn(16, 2)) for _ in range(STEPS)]
    flow = train(lambda: getattr(zuko.flows, name)(3, 2), lambda flow, x, c: -flow(c).log_prob(x).mean(), batches)
    x, context = batches[0]
    close(compile(flow)(context).log_prob(x), flow(context).log_prob(x))  # a distribution that holds partials
    assert counts()[0] == 3


@pytest.mark.filterwarnings("ignore:where received a uint8")
def test_pytorch_crf():
    torchcrf = pytest.importorskip("torchcrf")

    def make():
        return torch.nn.ModuleDict({"scores": torch.nn.Embedding(11, 5), "crf": torchcrf.CRF(5)})

    def batch():
        mask = torch.arange(7)[:, None] < torch.randint(1, 8, (3,))
        return torch.randint(11, (7, 3)), torch.randint(5, (7, 3)), mask.byte()

    model = train(make, lambda m, words, *rest: -m.crf(m.scores(words), *rest), [batch() for _ in range(STEPS)])
    decode = compile(model.crf.decode)
    for scores in torch.randn(3, 7, 3, 5):
        assert decode(scores) == model.crf.decode(scores)
    assert counts()[0] == 3


def test_transformers_hidden_states_from_the_first_call():
    transformers = pytest.importorskip("transformers")
    sizes = dict(vocab_size=50, hidden_size=32, intermediate_size=48, num_attention_heads=2)
    model = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=30, **sizes)).eval()
    compiled, tokens = compile(model), torch.tensor([[1, 2, 3]])
    with torch.no_grad():
        for _ in range(3):
            close(*(each(tokens, output_hidden_states=True).hidden_states for each in (compiled, model)))
    assert counts() == (2, 1)
