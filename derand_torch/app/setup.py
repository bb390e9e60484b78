"""What a run works on, before anything is trained."""

from dataclasses import dataclass, replace

from derand_torch.app.dataset import build_dataset
from derand_torch.app.settings import Config, build_task
from derand_torch.app.tasks import Task
from derand_torch.encoding.prepare import Dataset
from derand_torch.kernels.inputs import Inputs
from derand_torch.progress import stage
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels
from derand_torch.solvers.rows import Rows


@dataclass(frozen=True)
class Setup:
    config: Config
    task: Task
    dataset: Dataset
    compiled: CompiledProblem
    rows: dict[str, Rows]  # by split

    @staticmethod
    @stage("Reading and encoding the rows")
    def of(config: Config) -> "Setup":
        task = build_task(config)
        dataset = build_dataset(config, task)
        rows = {
            name: Rows([Inputs((split.x,))], Labels(split.y, split.attributes, split.key, split.weight))
            for name, split in dataset.splits.items()
        }
        compiled = CompiledProblem.of(task.problem(dataset), task.width(dataset), rows["train"].labels)
        return Setup(config, task, dataset, compiled, rows)

    def at_slack(self, slack: float) -> "Setup":
        """The rates stay the same, so members counted for one slack can be mixed for another."""
        task = replace(self.task, slack=slack)
        some_labels = self.rows["train"].labels[:1000]  # the problem's levels already name every group
        compiled = CompiledProblem(task.problem(self.dataset), self.compiled.output, some_labels)
        return replace(self, task=task, compiled=compiled)
