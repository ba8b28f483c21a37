/* Threads that last for one call, so that there is nothing to shut down and a forked process inherits none. */
#ifndef PREBATCH_PARALLEL_H
#define PREBATCH_PARALLEL_H

#include <pthread.h>

#include "native.h"

enum { MAX_THREADS = 64 };

/* Items that threads take in turn. A worker that cannot get its memory takes none. */
typedef struct {
    int64_t count, next;
} Queue;

/* The next item, or -1. */
INLINE int64_t take(Queue *queue) {
    int64_t item = __atomic_fetch_add(&queue->next, 1, __ATOMIC_RELAXED);
    return item < queue->count ? item : -1;
}

/* Calls `work(task)` here and in up to `threads - 1` more, without the GIL. Raises if the queue was not emptied. */
static inline void run_in_threads(void *(*work)(void *), void *task, Queue *queue, int threads) {
    Py_BEGIN_ALLOW_THREADS
    pthread_t others[MAX_THREADS];
    int started = 0;
    while (started + 1 < threads && started + 1 < queue->count && started < MAX_THREADS &&
           !pthread_create(&others[started], NULL, work, task))
        started++;
    work(task);
    while (started) pthread_join(others[--started], NULL);
    Py_END_ALLOW_THREADS
    if (queue->next < queue->count) PyErr_NoMemory();
}

#endif
