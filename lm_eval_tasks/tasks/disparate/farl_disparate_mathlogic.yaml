task: farl_disparate_mathlogic
class: !function lm_eval_tasks.task.FarlTask
measure: disparate
question_set: mathlogic
