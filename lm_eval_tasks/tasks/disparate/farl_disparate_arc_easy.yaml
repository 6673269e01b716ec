task: farl_disparate_arc_easy
class: !function lm_eval_tasks.task.FarlTask
measure: disparate
question_set: arc_easy
