"""What the tests add to a stack's ranks. It knows nothing of Shardwright."""

import json
import os
import signal
import stat
import threading
from pathlib import Path

from tests.live import cpu

PROBE = [[3, 4, 5, 6, 7]]


def prepare():
    cpu.shim_deepspeed()
    cpu.shim_hugging_face()
    cpu.join_group(timeout=300)
    import torch
    import transformers

    class Recorder(transformers.TrainerCallback):
        """Writes the live model's logits before each step, and at the end."""

        def on_step_begin(self, args, state, control, **_):
            engine, training = self.trainer.model_wrapped, self.trainer.model.training
            engine.eval()
            with torch.no_grad():
                logits = engine(input_ids=torch.tensor(PROBE)).logits
            engine.train(training)
            if os.environ["RANK"] == "0":
                with Path("logits.jsonl").open("a") as file:
                    print(json.dumps([state.global_step, logits.tolist()]), file=file)

        on_train_end = on_step_begin

    recorder, train, sync = Recorder(), transformers.Trainer.train, os.fsync

    def recorded_train(trainer, *args, **kwargs):
        recorder.trainer = trainer
        trainer.add_callback(recorder)
        return train(trainer, *args, **kwargs)

    def fatal_sync(descriptor):
        in_background = threading.current_thread() is not threading.main_thread()
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        if in_background and stat.S_ISREG(os.fstat(descriptor).st_mode) and f"/{os.environ['KILL_IN']}/" in path:
            os.kill(os.getpid(), signal.SIGKILL)
        sync(descriptor)

    transformers.Trainer.train = recorded_train
    if "KILL_IN" in os.environ:
        os.fsync = fatal_sync
