"""With this folder on PYTHONPATH, every Python process that imports torch gets the pretend CUDA, workers too."""

import importlib.util
import sys


class AfterTorch:
    def find_spec(self, name, *_):
        if name not in ("torch", "torch._dynamo") or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None:
            load = spec.loader.exec_module

            def load_and_pretend(module):
                load(module)
                importlib.import_module("pretend_cuda").install()

            def load_without_pretending(module):
                with importlib.import_module("pretend_cuda").real_cuda():
                    load(module)

            spec.loader.exec_module = load_and_pretend if name == "torch" else load_without_pretending
        return spec

    is_searching = False


sys.meta_path.insert(0, AfterTorch())
