// Draws each stream with its boxes and zones, the list of events, and the zone that is being drawn.
import { byId, clock, fill, fillList, html, number, percent, status, styled, svg } from "./dom.js";

const TONES = 6;
// The stream that a zone is being drawn on, and its corners so far, in shares of the frame.
let drawing = null;
let scenes = [];

const keyOf = (scene) => `${scene.node}/${scene.stream}`;
const share = (value) => `${100 * value}%`;
const toneOf = (label) => `tone${[...label].reduce((total, letter) => total + letter.codePointAt(0), 0) % TONES}`;
const tomlKey = (name) => (/^[\w-]+$/.test(name) ? name : JSON.stringify(name));
const picture = (key, alt) => html("img", { "data-src": `pictures/${key}`, alt, loading: "lazy" });

const placed = (element, [left, top, right, bottom], [width, height]) => styled(element, {
  left: share(left / width), top: share(top / height),
  width: share((right - left) / width), height: share((bottom - top) / height),
});

function box({ label, confidence, box: edges }, [width, height]) {
  const side = `${edges[1] / height < 0.06 ? "inside" : ""} ${edges[0] / width > 0.85 ? "leftward" : ""}`;
  const text = html("span", { class: side }, `${label} ${percent(confidence)}`);
  return placed(html("div", { class: `box ${toneOf(label)}` }, text), edges, [width, height]);
}

function gateNotes(caption, size) {
  if (!caption || !byId("show-gate").checked) return [];
  return ["motion", "regions"].flatMap((kind) => caption[kind].map((edges) => placed(html("div", { class: kind }), edges, size)));
}

function figure(scene) {
  const { caption } = scene, [width, height] = caption?.frame_size ?? scene.picture_size ?? [16, 9];
  const corners = drawing?.key === keyOf(scene) ? drawing.corners : null, zones = Object.entries(scene.zones);
  const at = (element, [x, y]) => styled(element, { left: share(x), top: share(y) });
  const lowest = (points) => points.reduce((best, one) => (one[1] - one[0] > best[1] - best[0] ? one : best));
  const frame = html("div", { class: `frame${corners ? " drawing" : ""}` },
    scene.picture ? picture(scene.picture, `The stream ${scene.stream}`) : html("p", {}, "No preview"),
    svg("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none" },
      ...zones.map(([, points]) => svg("polygon", { class: "zone", points: points.join(" ") })),
      svg("polygon", { class: "draft", points: (corners ?? []).join(" ") })),
    ...zones.map(([name, points]) => at(html("span", { class: "zone-name" }, name), lowest(points))),
    ...(corners ?? []).map((point) => at(html("span", { class: "corner" }), point)),
    ...gateNotes(caption, [width, height]),
    ...(caption?.objects ?? []).map((one) => box(one, [width, height])));
  const label = caption?.label && !caption.frame_size ? `${caption.label} ${percent(caption.confidence)}` : "";
  return html("figure", { class: scene.problem ? "down" : "", "data-stream": keyOf(scene) },
    styled(frame, { aspectRatio: `${width} / ${height}`, maxWidth: `${470 * width / height}px` }),
    html("figcaption", {}, status(scene.problem ? "offline" : "online", `${scene.stream} on ${scene.node}`),
      html("span", { class: "dim" }, scene.problem || label), html("button", { type: "button" }, "Draw a zone")));
}

function redraw() {
  fill("scenes", scenes.map(figure));
  byId("gate").hidden = !scenes.some((one) => one.picture && one.caption?.frame_size);
  byId("editor").hidden = !drawing;
  if (!drawing) return;
  const [node, stream] = drawing.key.split("/").map(tomlKey);
  const name = byId("zone-name").value.trim().replace(/[^\p{L}\p{N}_-]+/gu, "-").replace(/^[-_]+/, "") || "zone1";
  const line = `events.zones.${tomlKey(name)} = [${drawing.corners.map((point) => `[${point.join(", ")}]`).join(", ")}]`;
  fill("zone-table", [`[nodes.${node}.streams.${stream}]`]);
  if (byId("zone-toml").value !== line) byId("zone-toml").value = line;
  byId("zone-copy").disabled = drawing.corners.length < 3;
}

export function drawScenes(fleet) {
  scenes = fleet.scenes;
  byId("cameras").hidden = byId("happenings").hidden = !scenes.length && !fleet.events.length;
  redraw();
}

function eventRow({ event, picture: key, is_open }) {
  const seconds = (new Date(event.time) - new Date(event.start_time)) / 1000;
  const ending = { stream_lost: ", until the stream was lost", stopped: ", until it was stopped" }[event.reason] ?? "";
  const open = is_open ? status("online", "now") : "its end was not heard";
  const thumbnail = key && html("a", { href: `pictures/${key}`, target: "_blank" }, picture(key, event.label));
  return html("li", {}, thumbnail || html("span", { class: "blank" }), html("div", {},
    html("b", {}, event.sub_label ? `${event.label}: ${event.sub_label}` : event.label), ` ${percent(event.confidence)}`,
    html("small", {}, [event.stream, ...event.visited_zones].join(" → ")),
    html("small", {}, `${clock(event.start_time || event.time)} · `,
      event.kind === "end" ? `${number(seconds || 0, " s")}${ending}` : open)));
}

export function drawEvents({ events }) {
  const none = html("li", { class: "dim" }, "None since the dashboard started.");
  fillList("events", events.length ? events.map(eventRow) : [none]);
}

function on(id, kind, act) {
  byId(id).addEventListener(kind, (event) => {
    act(event);
    redraw();
  });
}

on("scenes", "click", ({ target, clientX, clientY }) => {
  const key = target.closest("figure")?.dataset.stream, frame = target.closest(".drawing")?.getBoundingClientRect();
  // A click close to an edge means that edge.
  const rounded = (value) => (value < 0.02 ? 0 : value > 0.98 ? 1 : Number(value.toFixed(3)));
  if (target.closest("button")) drawing = { key, corners: [] };
  else if (frame) drawing.corners.push([(clientX - frame.left) / frame.width, (clientY - frame.top) / frame.height].map(rounded));
});
on("zone-name", "input", () => {});
on("show-gate", "change", () => {});
on("editor", "submit", (event) => event.preventDefault());
on("zone-undo", "click", () => drawing.corners.pop());
on("zone-close", "click", () => { drawing = null; });
on("zone-copy", "click", () => {
  byId("zone-toml").select();
  document.execCommand("copy");  // `navigator.clipboard` exists only over HTTPS and on localhost.
});
