"""Train gensim's skip-gram model on a file of walks, its fastest input, and print the time.

python -m benchmarks.gensim_script WALKS OUT
"""

import os
import sys
import time

import numpy as np
from gensim.models import Word2Vec

walks_path, output_path = sys.argv[1:]
start = time.perf_counter()
settings = {"vector_size": 128, "window": 10, "negative": 5, "sg": 1, "epochs": 1, "min_count": 1}
vectors = Word2Vec(corpus_file=walks_path, workers=len(os.sched_getaffinity(0)), **settings).wv
print(time.perf_counter() - start)
np.save(output_path, vectors[[str(node) for node in range(len(vectors))]])
