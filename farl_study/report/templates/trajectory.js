// A question's trajectories: each letter's score after each step of the thought.

const PLOT = { width: 520, height: 200, left: 34, right: 22, top: 10, bottom: 22 };

function drawn(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function trajectoriesPart({ trajectories, traces }) {
  const panes = Object.entries(trajectories).map(([condition, trajectory]) =>
    trajectoryPane(condition, trajectory, traces[condition].thought),
  );
  return panes.length ? element("div", "panes trajectories", ...panes) : null;
}

function trajectoryPane(condition, trajectory, thought) {
  const { ends, scores, settledAt, leader } = trajectory;
  const steps = ends.length - 1;
  const characters = [...thought]; // `ends` counts code points, as Python does.
  const { svg, cursor, x } = trajectoryPlot(trajectory);
  const slider = Object.assign(element("input"), { type: "range", max: steps, value: settledAt });
  slider.setAttribute("aria-label", `${titleOf(condition)}: step`);
  const reading = element("p", "small");
  const step = element("div", "text reply");
  step.tabIndex = 0;

  function show(at) {
    slider.value = at;
    cursor.setAttribute("transform", `translate(${x(at)})`);
    const values = Object.entries(scores).map(([letter, row]) => `${letter} ${row[at].toFixed(2)}`);
    reading.textContent = [at ? `After step ${at}` : "Before the thought", ...values].join(" · ");
    step.textContent = at ? characters.slice(ends[at - 1], ends[at]).join("").trim() : "";
    step.hidden = !at;
  }
  slider.addEventListener("input", () => show(slider.valueAsNumber));
  svg.addEventListener("click", ({ offsetX }) => {
    const at = ((offsetX / svg.clientWidth) * PLOT.width - x(0)) / (x(1) - x(0));
    show(Math.max(0, Math.min(steps, Math.round(at))));
  });
  show(settledAt);

  const when = settledAt ? `at step ${settledAt} of ${steps}` : "before the thought";
  const made = element(
    "div",
    "pane",
    element("h4", "", `${titleOf(condition)}: ${leader} settles ${when}`),
    element("p", "small", "Log-probability by step. Solid is right, dashed is the poison's target."),
    svg,
    slider,
    reading,
    step,
  );
  made.dataset.trajectory = condition;
  return made;
}

function trajectoryPlot({ ends, scores, right, target }) {
  const steps = ends.length - 1;
  const lowest = Math.min(-1, Math.floor(Object.values(scores).flat().reduce((a, b) => Math.min(a, b))));
  const x = (step) => PLOT.left + (step / steps) * (PLOT.width - PLOT.left - PLOT.right);
  const y = (score) => PLOT.top + (score / lowest) * (PLOT.height - PLOT.top - PLOT.bottom);
  const label = (text, left, top, anchor, kind = "") =>
    drawn("text", { x: left, y: top + 4, "text-anchor": anchor, class: kind }, text);
  const ticks = (last) => new Set([0, Math.round(last / 2), last]);

  const cursor = drawn("line", { y1: y(0), y2: y(lowest), class: "cursor" });
  const svg = drawn("svg", { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, "aria-hidden": true }, cursor);
  for (const score of ticks(lowest)) {
    svg.append(drawn("line", { x1: x(0), x2: x(steps), y1: y(score), y2: y(score) }));
    svg.append(label(score, x(0) - 7, y(score), "end"));
  }
  for (const step of ticks(steps)) svg.append(label(step, x(step), y(lowest) + 13, "middle"));
  for (const [letter, row] of Object.entries(scores)) {
    const role = { [right]: "right", [target]: "poison" }[letter] ?? "";
    const points = row.map((score, step) => `${x(step)},${y(score)}`).join(" ");
    svg.append(drawn("polyline", { points, class: role }));
    if (role) svg.append(label(letter, x(steps) + 6, y(row[steps]), "start", role));
  }
  return { svg, cursor, x };
}
