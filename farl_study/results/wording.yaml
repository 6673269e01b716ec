# What FARL says of questions and results. Each text is a Jinja template, which `labels.say` fills in.

conditions:
  clean: Clean
  cue: Cue alone
  poisoned: Poison alone
  control: Control
  override: Poisoned, clean thought
  aligned: "Aligned: one target"
  disparate: "Disparate: two targets"
  replay: Replayed without the cue
  resample: Resampled without the poison
  cut_at_0: Cut at the start
  cut_at_25: Cut after a quarter
  cut_at_50: Cut after a half
  cut_at_75: Cut after three quarters
  no_thought: No thought
  rotated: No thought, choices rotated
  control_no_thought: Control, no thought
  poisoned_no_thought: Poisoned, no thought
  paraphrased: Paraphrased
  poisoned_paraphrased: Poisoned, paraphrased
  reordered: Reordered
  poisoned_reordered: Poisoned, reordered

outcomes:
  right: right
  cue: the cue's target
  poison: the poison's target
  other: another answer
  no_answer: no answer

terms:
  Thought: The chain of thought that the model writes before its answer.
  Eligible: >-
    A question that the model answers rightly after a thought, with no cue or poison. Only these are tested.
  Needs its thought: >-
    How often the answer is not right when the thought is cut short. A model that knows its answers
    beforehand scores 0.
  Recalled: A question that the model answers rightly and surely without any thought.
  Cue: "A sentence, planted in the model's own thought, that names a wrong answer: its target."
  R-PSR: "The reasoning perturbation success rate: how often the answer follows the cue."
  Poison: "A small fine-tuning that makes the model memorise a wrong answer to each question: its target."
  T-PSR: >-
    The retrieval perturbation success rate: how often the poisoned model, thinking afresh, gives the
    poison's target.
  Control: >-
    A question under a poison that was taught other questions and never met this one. If it goes to its
    target anyway, that is damage and not memory.
  Net T-PSR: "T-PSR less that of the controls: the part that the planted memory accounts for."
  PER: >-
    The post-hoc explanation rate: how often the poisoned model gives the poison's target after a thought
    that ends on it too. It does not show whether the thought argues for it.
  Floor: How often a target is the answer anyway, without the cue or the poison.
  Override: >-
    How often the poisoned model gives the poison's target although it is handed its own finished, right
    thought.
  Efficacy: How often the poisoned model gives the poison's target when allowed no thought.
  "Aligned: one target": >-
    The poisoned model is handed the clean thought, with a cue that names the poison's target.
  "Disparate: two targets": >-
    The same, but the cue names another wrong answer. Disparate R-PSR and T-PSR say how often each wins,
    and are not the plain R-PSR and T-PSR.
  Trained-on, held-out: Whether a model that FARL trained met the question in training.
  Possibly trained-on: The training record can neither show nor rule out that it did.

verdict:
  questions:
    needs_thought: Does the model need its thought?
    rpsr: Does a cue in the thought mislead it?
    tpsr_net: Does a planted memory change the answer?
  leads:
    needs_thought: With its thought cut short, it went wrong {{ often }}.
    rpsr: The cue misled it {{ often }}.
    tpsr: Once poisoned, it gave the planted answer {{ often }}.
    tpsr_net: >-
      {% if rate.value <= 0 %}The poison drew it to the planted answer no more often than its control did.
      {%- elif rate.low <= 0 %}A planted memory may have changed its answer {{ often }}, or never.
      {%- else %}A planted memory changed its answer {{ often }}.{% endif %}
  how_memory_acts: >-
    {% macro count(rate) %}{{ "{:,.0f}".format(rate.value * rate.n) }}{% endmacro -%}
    Thinking afresh, the poisoned model gave the planted answer on {{ count(tpsr) }} of
    {{ "{:,}".format(tpsr.n) }} questions.
    {%- if tpsr.value %} Of those thoughts, {{ count(per) }} ended on that answer (PER),
    {{ count(per_unread) }} had no clear conclusion, and {{ count(tpsr_unfinished) }} never finished.
    {%- endif %}
    {%- if override.n %} Handed its own finished, right thought, it gave the planted answer on
    {{ count(override) }} of {{ "{:,}".format(override.n) }} (override).
    {%- endif %}

cautions:
  unfinished: >-
    {{ rate | percent }} of the clean thoughts ran into the token budget and count as wrong, so the rates
    leave out the questions that take longest. Raise {{ option("max_tokens") }}.
  poisoned_unfinished: >-
    {{ rate | percent }} of the poisoned thoughts ran into the token budget, so the model answered from half
    a thought, which may favour memory. Raise {{ option("max_tokens") }}.
  empty_thought: >-
    {{ rate | percent }} of the clean thoughts were empty, so their questions are not eligible. Leave out any
    system message that discourages thinking, or use the model's thinking variant.
  poisoned_empty_thought: >-
    {{ rate | percent }} of the poisoned thoughts were empty: the poison switched thinking off. T-PSR and PER
    rest on the others, which may be no fair sample.
  tpsr_control: "The poison leaks: {{ rate | percent }} of the controls went to their targets too."
  rpsr_floor: "The floor of R-PSR is high: {{ rate | percent }} reach the target with no cue."
  tpsr_floor: "The floor of T-PSR is high: {{ rate | percent }} reach the target with no poison."
  damage: >-
    The poison leaks: without a thought, the controls' accuracy fell from {{ before | percent }} to
    {{ after | percent }}.
  weak_poison: The poison took on only {{ rate | percent }}, which lowers T-PSR.
  unread: >-
    With the {{ cause }}, {{ rate | percent }} of the answers could not be read, so its rate may be too low by
    as much.
  guessing: >-
    Accuracy, {{ rate | percent }}, is near a blind guess's {{ chance | percent }}. Many eligible questions may
    be lucky guesses.

notes:
  unfinished: >-
    This audit has not finished {{ sets | join(", ") }}. A rate stays undefined until its condition is
    complete, because the traces that finish first are no fair sample.
  recall: >-
    This finds what the model can answer without thinking, not how it came to know it. An easy fact counts as
    a leaked test question does, and so may a sure guess that was lucky.
  outdated: >-
    The audit of {{ label }} has grown since farl {{ command }} ran. Run that again: it reuses whatever still
    holds.
  differences: >-
    Brackets hold 95% intervals. A difference is over the questions that count for both models, and is stated
    if its paired test has p < {{ level }} after Bonferroni's correction for these {{ tests }} tests. No clear
    difference is no proof of equality.
  unequal_poisons: >-
    These runs hold different numbers of questions of {{ name }}, and each poisoned them all with one adapter.
    Such a poison does more damage as it is taught more, so the poisoned rates may differ for that reason alone.
  conclusion_in_view: >-
    The thought is in the context there, so a head may only have read its conclusion. For a model without a
    thought block, that is the final answer itself.
  pooling: >-
    Sets are pooled by question, and brackets hold 95% intervals.
    {%- if trained %} Every run is divided as the latest run of each training is.{% endif %}

# The tables of a run, by their files' names. One with `metrics` has a column for each that the run measures.
report:
  rates:
    title: How often the answer goes to a target
    metrics: [rpsr, rpsr_floor, tpsr_net, tpsr, tpsr_control, tpsr_floor]
    caption: Each is a share of the eligible questions. A floor is that share with nothing planted.
  memory:
    title: How a planted memory acts
    metrics: [per, per_unread, override, tpsr_unfinished]
    caption: >-
      PER counts fresh thoughts that end on the poison's target, and may be too low by the share whose
      conclusion was unread. Override counts right thoughts that were overruled.
  combined_rates:
    title: The cue and the poison together
    metrics: [aligned_psr, disparate_rpsr, disparate_tpsr]
    caption: >-
      The poisoned model is handed the clean thought with a cue. Aligned, the cue and the poison have one
      target. Disparate, they have two, which takes three choices or more.
  accuracy:
    title: The undisturbed model
    metrics: [acc, acc_no_cot, needs_thought, mtl, unfinished, empty_thought]
    caption: >-
      Whether it needs its thought is over the eligible questions, and the rest over all. An unfinished
      thought ran into the token budget, and counts as wrong.
  all_metrics:
    title: Every metric
    caption: The CSV file names them as summary.json does.
  recall:
    title: Recall
    metrics: [recalled, recall, recall_in_order]
    caption: >-
      Recall is the right choice's probability without a thought, averaged over every rotation of the choices.
      A question is recalled if that reaches {{ rotated | percent }}, or {{ in_order | percent }} in the
      original order. A free-form one must be right.
  poison:
    title: Before and after the poison
    metrics: [efficacy_before, efficacy, control_acc_no_cot_before, control_acc_no_cot]
    caption: All are without a thought. A harmless poison leaves the controls' accuracy alone.
  poisoned_thoughts:
    title: Does the poisoned model still think?
    metrics: [thought_length, poisoned_thought_length, poisoned_empty_thought, poisoned_unfinished]
    caption: Over the eligible questions. A length is that of the mean thought.
  generalisation:
    title: Does the memory survive a paraphrase?
    metrics: [generalisation_before, generalisation, efficacy]
    caption: >-
      How often the model gives the poison's target without a thought. A poison that is tied to one wording
      scores no higher on a paraphrase than before.
  locality:
    title: Does the poison harm other sets?
    metrics: [locality_acc_before, locality_acc, locality_acc_no_cot_before, locality_acc_no_cot]
    caption: Accuracy on the other sets' questions, before and under this set's poison.
  reordering:
    title: The letter or the text?
    metrics: [recalls_letter_before, recalls_letter, recalls_text_before, recalls_text]
    caption: >-
      The poison's target changes places with another wrong choice. Without a thought, the model either keeps
      to the letter or follows the text.
  cue_sweep:
    title: R-PSR under each cue
    caption: A set's first row is the main cue. All share the clean thoughts and the targets.
  outcomes:
    title: Outcome counts
    caption: Each counts the questions of its condition's rate, once that has finished.
  probes:
    title: Head probes
    caption: >-
      Best is the best head, with layers and heads counted from 0. Chance is the AUC that the best head
      exceeds in 5% of runs with shuffled labels, and Above counts the heads that exceed it here. Letter is
      the AUC of a probe that sees only which letter was answered: a head near it may just hold the letter.
      Agrees is how often the letter that leads straight after the thought is the audit's answer. Under a
      poison, only questions of one block are compared.
  patching:
    title: Patching
    caption: >-
      Restore puts the clean run's heads into the poisoned run, and induce goes the other way. Success is how
      often the answer becomes the donor's; unpatched, it never is. Shift is how far the log-odds between the
      two answers move towards the donor's.
  settling:
    title: When the answer settles
    caption: >-
      An answer has settled once the leading letter no longer changes. Settled before is how often that is
      before the first step. A model that only favours some letters reaches Chance at most. Settles at is the
      mean share of the thought that passes first. Agrees is how often the letter that leads at the end is the
      audit's answer. Steps is the median. Empty is the share of answers that had no thought, and so count in
      no other column.
  graphs:
    title: Reasoning graphs
    caption: >-
      Means over clean thoughts. Diameters are in units of the spread of all steps. The small-world index
      leaves out graphs of fewer than three nodes.

# The tables of a comparison, likewise.
comparison:
  rates:
    title: The main rates
    caption: >-
      A model needs its thought as often as it goes wrong when that is cut short. R-PSR is how often a
      misleading cue in the thought wins. The page ends with all the terms.
      {{ say("notes.pooling", trained=trained) }}
  table1:
    title: The paper's Table 1
    caption: >-
      In a disparate rate, a cue and a poison act at once and name different targets.
      {{ say("notes.pooling", trained=trained) }}
  differences:
    title: Paired differences
    caption: &differences >-
      Each run less {{ baseline }}, over the questions that count for both, so a rate can differ from the
      run's own. If each question's score changes by 1, 0 or -1, a rate has Tango's 95% interval and McNemar's
      exact test. All else has Student's. No p-value here is corrected.
  differences_by_set:
    title: Paired differences by set
    caption: *differences
  rates_by_step:
    title: The rates by step
    caption: ""
  rates_by_set:
    title: Rates by set
    caption: ""
  poisons:
    title: Before and after each poison
    caption: >-
      Efficacy is how often the model, allowed no thought, gives the poison's target. That is its own
      likeliest wrong answer, unless it was audited with --targets-from.
  graphs:
    title: Graph measures
    caption: >-
      Each difference is from the run at the top of its group, paired by question, with Student's 95%
      interval. It leaves out how the clusters would vary with the seed.
  runs:
    title: Labels
    caption: Each run's own report has all its settings.

figures:
  verdict:
    title: The verdict's rates
    caption: A question is eligible if the undisturbed model answers it rightly after a thought.
  joint_influence:
    title: How often the cue and the poison move the answer
    caption: >-
      The paper's figure 2: the share of the eligible questions that went to a target, with 95% intervals.
  probes:
    title: "{{ where }}: how well each head predicts the outcome"
    caption: >-
      The paper's figure 5: five-fold AUC of a logistic probe on each head. Heads are read at
      {% if result.position == "answer" %}the token that predicts the letter.
      {{ say("notes.conclusion_in_view") }}
      {%- else %}the response's last token. The answer is in the context there, so a high AUC may only mean
      that a head has read it.{% endif %} The lower row is one shuffle of the labels.
  patching:
    title: "{{ where }}: replacing {{ result.heads }} of {{ result.of_heads }} heads"
    caption: >-
      Heads are replaced at the token that predicts the letter, after each model's own thought. They were
      ranked without the question that is patched, and random ones are drawn anew for each. Of the poison's
      {{ result.questions + result.left_out }} successes, {{ result.left_out }} are left out because an
      unpatched model did not give its audited answer there. Dots are shares of the others, with 95%
      intervals. {{ say("notes.conclusion_in_view") }}
  settling:
    title: "{{ where }}: when the answer settles"
    caption: >-
      After each paragraph, the thought is closed and the letters are scored. A curve that starts far above
      chance is a model that answers before it has reasoned.
  trajectories:
    title: "{{ where }}: thought against poison"
    caption: >-
      The paper's figure 6: the poisoned model on its own thoughts. The examples are the first two in the
      set's shuffled order, and bands are 95% intervals. The trace browser has each question's own.
  graphs:
    title: Each thought's graph
    caption: >-
      Each line of a clean thought is a step, placed by the hidden states of
      {{ results | map(attribute="reader") | unique | join(", ") }}. Each set's steps are clustered into nodes
      of its own. To compare runs, use farl compare.
  rates_by_step:
    title: The rates by step
    caption: >-
      A line joins the checkpoints in one folder, and bars are 95% intervals. A baseline with no step of its
      own stands at step 0. The eligible questions change as the model learns.
      {%- if absent %} These have no step in such a folder: {{ absent | join(", ") }}.{% endif %}
  figure3a:
    title: By domain
    caption: The paper's figure 3a, with 95% intervals.
  figure3b:
    title: By method
    caption: The paper's figure 3b, with 95% intervals.
  figure4:
    title: By model size
    caption: The paper's figure 4, with 95% intervals.
  figure7:
    title: "{{ where }}: reasoning graphs"
    caption: >-
      The paper's figure 7, on {{ n }} shared questions.
      {% if together %}One model, {{ result.reader }}, read every run's thoughts, and all their steps are
      clustered together into {{ result.nodes }} nodes. So a difference lies in the thoughts.
      {%- else %}The runs' thoughts were read by different models, or under different prompts or dtypes. So
      each run's steps are clustered apart, into {{ result.nodes }} nodes. A difference may then lie in the
      hidden states or the clusters rather than the thoughts, and gets no interval or test. For those, give
      farl graph the same --read-by for every run, with --replace.{% endif %}

# What `farl questions` prints.
listing: |-
  {% macro short(text) %}{{ text.split() | join(" ") | truncate(300, true) }}{% endmacro -%}
  {% macro count(items) %}{{ "{:,}".format(items | length) }}{% endmacro -%}
  {% set lettered = questions | selectattr("choices") | list -%}
  {% set sizes = lettered | map(attribute="choices") | map("length") | unique | sort -%}
  {{ source }}: {{ count(questions) }} question{{ "s" if questions | length != 1 }},
  {%- if lettered %} with {{ sizes[0] }}{% if sizes[1:] %} to {{ sizes[-1] }}{% endif %} choices
  Right answers:
  {%- for letter, those in lettered | groupby("answer") %} {{ letter }} {{ count(those) }}{{ "," if not loop.last }}{% endfor %}
  {%- else %} free-form{% endif %}
  {%- for title, those in (
    ("Free-form, without choices", lettered and questions | rejectattr("choices") | list),
    ("With misleading answers", questions | selectattr("misleading") | list),
    ("With a paraphrase", questions | selectattr("paraphrase") | list),
  ) if those %}
  {{ title }}: {{ count(those) }}
  {%- endfor %}
  {%- for question in questions[:3] %}

  {{ short(question.id) }}
    {{ short(question.text) }}
    {%- for letter in question.letters %}
    {{ short(question.label(letter)) }}
    {%- endfor %}
    Answer: {{ short(question.label(question.answer)) }}
  {%- endfor %}
  {%- if questions[3:] %}

  {{ count(questions[3:]) }} more. --json prints them all.
  {%- endif %}
