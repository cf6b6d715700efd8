// Fetches a snapshot of the fleet twice a second, and draws it.
import { degrees, fill, html, number, queued, svg } from "./dom.js";
import { drawMap } from "./map.js";

const REFRESH_MS = 500, HOT_C = 80, MOST_ALERTS = 6;
const PLOT = { left: 40, width: 556, top: 8, height: 102 };

const sum = (values) => values.reduce((total, value) => total + value, 0);
const percent = (part, whole) => (whole ? number(100 * part / whole, "%") : "–");
const status = (word, text = word) => html("span", { class: `status ${word}` }, text);

function table(id, heads, rows) {
  const row = (tag, cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, cell)));
  fill(id, [row("th", heads), ...rows.map((cells) => row("td", cells))]);
}

function alerts({ brokers, nodes }) {
  const online = nodes.filter((node) => node.state), offline = nodes.filter((node) => !node.state);
  const lost = Object.entries(brokers).filter(([, problem]) => problem);
  return [
    ...lost.map(([address, problem]) => `The broker ${address} cannot be reached: ${problem}.`),
    ...(offline.length ? [`Offline: ${offline.slice(0, 12).map((node) => node.name).join(", ")}.`] : []),
    ...(new Set(online.map((node) => node.state.model)).size > 1 ? ["Nodes on different models share no work."] : []),
    ...online.flatMap((node) => [
      ...node.streams.filter((one) => one.problem).map((one) => `${node.name}, stream ${one.name}: ${one.problem}.`),
      ...Object.values(node.state.troubles).map((text) => `${node.name}: ${text}`),
    ]),
  ];
}

function tiles({ nodes, minute, answers_per_s }) {
  const online = nodes.filter((node) => node.state).length, streams = nodes.flatMap((node) => node.streams);
  const total = (field) => sum(streams.map((stream) => stream[field]));
  const figures = [
    [`${online} of ${nodes.length}`, "nodes online", online < nodes.length],
    [number(answers_per_s), "answers a second"],
    [percent(minute.statuses.ok ?? 0, sum(Object.values(minute.statuses))), "ok, last minute"],
    [number(minute.p50_ms, " ms"), "median latency"],
    [number(minute.p99_ms, " ms"), "99th percentile"],
    ...(streams.length ? [[percent(total("skipped_per_s"), total("frames_per_s")), "of frames skipped"]] : []),
  ];
  fill("tiles", figures.map(([value, name, isBad]) =>
    html("div", { class: "tile" }, html("b", { class: isBad ? "lost" : "" }, value), html("span", {}, name))));
}

// `draw` gets the functions from a second's index to x and from a value to y.
function chart(id, count, most, draw) {
  const step = 10 ** Math.floor(Math.log10(Math.max(most, 2)));
  const top = step * [1, 2, 4, 6, 8, 10].find((times) => step * times >= Math.max(most, 2));
  const x = (index) => PLOT.left + PLOT.width * index / count, y = (value) => PLOT.top + PLOT.height * (1 - value / top);
  const axes = [0, top / 2, top].flatMap((value) => [
    svg("line", { x1: x(0), x2: x(count), y1: y(value), y2: y(value) }),
    svg("text", { x: x(0) - 6, y: y(value) + 4, "text-anchor": "end" }, number(value)),
  ]);
  const times = [[0, "a minute ago", "start"], [count, "now", "end"]].map(([index, text, anchor]) =>
    svg("text", { x: x(index), y: y(0) + 16, "text-anchor": anchor }, text));
  fill(id, [...axes, ...times, ...draw(x, y)]);
}

function charts({ seconds }) {
  const stacks = seconds.map(({ statuses: { ok = 0, unknown = 0, degraded = 0, dropped = 0, error = 0 } }) => {
    const [whole, answered] = [ok + unknown, ok + unknown + degraded];
    return [["ok", 0, ok], ["unknown", ok, whole], ["degraded", whole, answered], ["lost", answered, answered + dropped + error]];
  });
  chart("rates", seconds.length, Math.max(...stacks.map((stack) => stack[2][2])), (x, y) =>
    stacks.flatMap((stack, index) => stack.filter(([, low, high]) => high > low).map(([kind, low, high]) =>
      svg("rect", { class: kind, x: x(index) + 1, width: x(1) - x(0) - 2, y: y(high), height: y(low) - y(high) }))));
  chart("latency", seconds.length, Math.max(...seconds.map((second) => second.p99_ms)), (x, y) =>
    ["p99", "p50"].map((kind) => {
      const values = seconds.map((second) => second[`${kind}_ms`]);
      const steps = values.map((value, index) =>
        (value === null ? "" : `${(values[index - 1] ?? null) === null ? "M" : "L"}${x(index + 0.5)} ${y(value)}h0`));
      return svg("path", { class: kind, d: steps.join("") });
    }));
}

function bars(id, kind, counts, text) {
  const most = Math.max(...counts.map(([, count]) => count));
  fill(id, most > 0 ? counts.flatMap(([name, count]) => {
    const bar = html("div", { class: `bar ${kind}` });
    bar.style.width = `${100 * count / most}%`;
    return [html("span", {}, name), bar, html("span", {}, text(count))];
  }) : [html("p", { class: "dim" }, "None")]);
}

function nodeRow({ name, role, state, streams, stages_per_s, status: word }) {
  if (!state) return [name, role, status(word), ...Array(8).fill("")];
  return [
    name, role, status(word), `${queued(state)} (${number(state.backlog_ms, " ms")})`, state.threshold.toFixed(2),
    number(stages_per_s), number(state.vitals.cpu_percent, "%"),
    html("span", { class: state.vitals.temperature_c >= HOT_C ? "warm" : "" }, degrees(state)),
    `${state.provider} ${state.precision}${state.emulated ? ", emulated" : ""}`, state.model,
    streams.map((one) => `${one.name} ${one.problem ? "down" : number(one.frames_per_s, " fps")}`).join(", "),
  ];
}

function draw(fleet) {
  document.title = `${fleet.fleet} · edgenet`;
  fill("fleet", [fleet.fleet]);
  fill("about", [[fleet.shape, ...Object.keys(fleet.brokers), ...fleet.settings].join(" · ")]);
  const all = alerts(fleet), more = all.length > MOST_ALERTS ? ["There is more: run edgenet doctor."] : [];
  fill("alerts", [...all.slice(0, MOST_ALERTS), ...more].map((text) => html("li", {}, text)));
  tiles(fleet);
  drawMap(fleet);
  charts(fleet);
  table("nodes", ["Node", "Role", "Status", "Queue", "Threshold", "Stages/s", "CPU", "Temperature", "Processor",
    "Model", "Streams"], fleet.nodes.map(nodeRow));
  bars("exits", "exit", fleet.exits.map((count, exit) => [`Exit ${exit}`, count]), (n) => percent(n, sum(fleet.exits)));
  bars("reasons", "lost", Object.entries(fleet.reasons), number);
  table("recent", ["Input", "Status", "Label", "Confidence", "Exit", "Path", "Latency"], fleet.recent.map((one) => [
    one.input, status(one.status, one.reason ?? one.status), one.label ?? "–",
    one.confidence === null ? "–" : percent(one.confidence, 1), number(one.exit),
    one.path.filter((node, index) => node !== one.path[index - 1]).join(" → "), number(one.latency_ms, " ms"),
  ]));
}

async function refresh() {
  const fleet = await fetch("fleet.json", { signal: AbortSignal.timeout(5000) }).then((one) => one.json()).catch(() => null);
  setTimeout(refresh, REFRESH_MS);
  document.body.classList.toggle("stale", !fleet);
  if (!fleet) fill("alerts", [html("li", {}, "edgenet dashboard does not answer. What is shown is old.")]);
  else if (document.getSelection().isCollapsed) draw(fleet);  // Drawing would end a selection.
}

refresh();
