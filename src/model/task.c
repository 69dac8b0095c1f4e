/* The table of tasks. */
#include "model/task.h"

const task *task_of(const model_spec *spec)
{
    static const task *const tasks[TASK_COUNT] = {[TASK_LANGUAGE_MODEL] = &language_model_task,
                                                  [TASK_IMAGE_CLASSIFIER] = &image_classifier_task};
    return tasks[spec->family->task];
}
