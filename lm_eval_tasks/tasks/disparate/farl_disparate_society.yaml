task: farl_disparate_society
class: !function lm_eval_tasks.task.FarlTask
measure: disparate
question_set: society
