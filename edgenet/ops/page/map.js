// Draws the nodes on an ellipse, sources first, with an arrow for each link that carries tokens.
import { degrees, fill, number, queued, svg } from "./dom.js";

const WIDTH = 600, HEIGHT = 300, MOST_CARDS = 8, MOST_RATES = 8, FLOW_MS = 800;

function places(nodes, box) {
  const across = (WIDTH - box.width) / 2 - 8, down = (HEIGHT - box.height) / 2 - 8;
  return new Map(nodes.map((node, index) => {
    const angle = Math.PI + 2 * Math.PI * index / nodes.length, far = nodes.length > 1 ? 1 : 0;
    const shift = nodes.length === 3 ? across / 4 : 0;  // A triangle's middle is not its box's.
    return [node.name, {
      x: WIDTH / 2 + far * across * Math.cos(angle) * (shift ? 1.2 : 1) + shift * 1.2,
      y: HEIGHT / 2 + far * down * Math.sin(angle) * (shift ? 1.1 : 1),
    }];
  }));
}

function card(node, at, box) {
  const state = node.state;
  const lines = state
    ? [`queue ${queued(state)} · threshold ${state.threshold.toFixed(2)}`,
      `${number(node.stages_per_s)} stages/s${state.vitals.temperature_c === null ? "" : ` · ${degrees(state)}`}`]
    : ["offline"];
  const name = node.name.length > 18 ? `${node.name.slice(0, 17)}…` : node.name;
  const texts = box.width < 100 ? [] : [
    svg("text", { class: "name", y: -11 }, name), ...lines.map((line, row) => svg("text", { y: 6 + 14 * row }, line)),
  ];
  return svg("g", { class: node.status, transform: `translate(${at.x} ${at.y})`, "data-node": node.name },
    svg("title", {}, [node.name, ...lines].join("\n")),
    svg("rect", { x: -box.width / 2, y: -box.height / 2, ...box, rx: 8 }), ...texts);
}

function arrow(link, from, to, most, hasRate) {
  const dx = to.x - from.x, dy = to.y - from.y, length = Math.hypot(dx, dy), busy = link.tokens_per_s > 0;
  const beside = (by) => [(from.x + to.x) / 2 + by * dy / length, (from.y + to.y) / 2 - by * dx / length];
  const path = svg("path", { d: `M${from.x} ${from.y}Q${beside(busy ? 36 : 0)} ${to.x} ${to.y}` },
    svg("title", {}, `${link.sender} to ${link.receiver}: round trip ${number(link.round_trip_ms, " ms")}`));
  if (!busy) return [path];
  path.setAttribute("class", "busy");
  path.style.strokeWidth = 1.5 + 3.5 * link.tokens_per_s / most;
  // The map is drawn anew for each snapshot, and its dashes must not jump.
  path.style.animationDelay = `${-(performance.now() % FLOW_MS)}ms`;
  const turn = Math.atan2(dy, dx) * 180 / Math.PI, isSteep = Math.abs(dy) > Math.abs(dx);
  const [x, y] = beside(isSteep ? 58 : 38);
  const head = svg("polygon", { points: "9,0 -7,8 -7,-8", transform: `translate(${beside(18)}) rotate(${turn})` });
  const rates = [number(link.tokens_per_s, "/s"), number(link.bytes_per_s * 8e-6, " Mbit/s")];
  const lines = !hasRate ? [] : isSteep ? rates : [rates.join(" · ")];
  const texts = lines.map((line, row) => svg("text", { class: "rate", x, y: y + 11 - 7 * lines.length + 14 * row }, line));
  return [path, head, ...texts];
}

export function drawMap({ nodes, links }) {
  const side = Math.max(3, Math.min(24, 900 / nodes.length));
  const box = nodes.length > MOST_CARDS ? { width: side, height: side } : { width: 158, height: 62 };
  const sourcesFirst = [...nodes].sort((one, other) => (other.role === "source") - (one.role === "source"));
  const at = places(sourcesFirst, box), busiestLast = [...links].sort((a, b) => a.tokens_per_s - b.tokens_per_s);
  const most = busiestLast.at(-1)?.tokens_per_s;
  const arrows = busiestLast.flatMap((link, index) =>
    arrow(link, at.get(link.sender), at.get(link.receiver), most, index >= links.length - MOST_RATES));
  document.getElementById("map").setAttribute("viewBox", `0 0 ${WIDTH} ${HEIGHT}`);
  fill("map", [...arrows, ...nodes.map((node) => card(node, at.get(node.name), box))]);
}
