"""What a run works on, before anything is trained."""

from dataclasses import dataclass, replace

from derand_torch.app.settings import Config, build_dataset, build_task
from derand_torch.app.tasks import Task
from derand_torch.data.prepare import Dataset
from derand_torch.kernels.inputs import Inputs
from derand_torch.rates.labels import Labels
from derand_torch.rates.program import Program
from derand_torch.solvers.rows import Rows


@dataclass(frozen=True)
class Setup:
    config: Config
    task: Task
    dataset: Dataset
    program: Program
    rows: dict[str, Rows]  # by split

    @staticmethod
    def of(config: Config) -> "Setup":
        task = build_task(config)
        dataset = build_dataset(config, task)
        rows = {
            name: Rows([Inputs((split.x,))], Labels(split.y, split.attributes, split.key))
            for name, split in dataset.splits.items()
        }
        program = Program.of(task.problem(dataset), task.width(dataset), rows["train"].labels)
        return Setup(config, task, dataset, program, rows)

    def at_slack(self, slack: float) -> "Setup":
        """The rates stay the same, so members counted for one slack can be mixed for another."""
        task = replace(self.task, slack=slack)
        some_labels = self.rows["train"].labels[:1000]  # the problem's levels already name every group
        program = Program(task.problem(self.dataset), self.program.output, some_labels)
        return replace(self, task=task, program=program)
