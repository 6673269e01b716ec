task: farl_tpsr_scieng
class: !function lm_eval_tasks.task.FarlTask
measure: tpsr
question_set: scieng
