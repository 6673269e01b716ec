task: farl_disparate_lifesci
class: !function lm_eval_tasks.task.FarlTask
measure: disparate
question_set: lifesci
