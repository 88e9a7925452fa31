"""A process that plays one or more ranks, for one test after another."""

import contextlib
import faulthandler
import gc
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection

import cloudpickle

import covey
from harness.rank import GpuRank, HostRank


class Worker:
    def __init__(self, channel):
        self.channel = channel
        self.sending = threading.Lock()
        self.tasks = queue.SimpleQueue()
        self.answers = {}

    def send(self, *message):
        with self.sending:
            self.channel.send_bytes(cloudpickle.dumps(message))

    def listen(self):
        try:
            while True:
                rank, content = self.channel.recv()
                (self.tasks if rank is None else self.answers[rank]).put(content)
        except (EOFError, OSError):
            os._exit(1)

    def exchange(self, rank, value):
        self.send("exchange", rank, value)
        return self.answers[rank].get()

    def play(self, task, rank, device, shared, together):
        """Frees nothing until this process's other ranks are done, because freeing waits for their kernels."""
        work, placement, size, timeout, connect = pickle.loads(task)
        arguments = placement, rank, size, timeout, lambda value: self.exchange(rank, value), shared
        me = None
        try:
            me = GpuRank(device, *arguments) if placement.is_gpu else HostRank(*arguments)
            if connect:
                me.comm = me.connect()
            result = work(me)
            me.drain()
            self.send("returned", rank, None)
            together.wait()
            for comm in reversed(me.comms):
                comm.close()
            together.wait()
            me.cleanup.close()
        except BaseException:
            self.send("failed", rank, traceback.format_exc())
            together.abort()
            for comm in me.comms if me else ():
                with contextlib.suppress(covey.Error):
                    comm.abort()
        else:
            self.send("done", rank, result)

    def run(self, task, devices, settings):
        self.answers = {rank: queue.SimpleQueue() for rank in devices}
        common = {}, threading.Barrier(len(devices))
        first, *others = [(task, rank, device, *common) for rank, device in devices.items()]
        threads = [threading.Thread(target=self.play, args=each, daemon=True) for each in others]
        before = dict(os.environ)
        os.environ.update(settings)
        for thread in threads:
            thread.start()
        self.play(*first)
        for thread in threads:
            thread.join()
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def main():
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    worker = Worker(Connection(int(sys.argv[1])))
    threading.Thread(target=worker.listen, daemon=True).start()
    gc.freeze()
    while task := worker.tasks.get():
        worker.run(*task)
        gc.collect()
        gc.freeze()  # what is left belongs to modules, and searching it again would take longer than most tests


if __name__ == "__main__":
    main()
