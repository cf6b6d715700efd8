// Builds elements. Whatever is not an element goes in as text, so nothing from the network can become markup.

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
export const fill = (id, children) => document.getElementById(id).replaceChildren(...children);

export function number(value, unit = "") {
  if (value === null || value === undefined) return "–";
  return value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 }) + unit;
}

export const queued = (state) => state.input_queue + state.output_queue;
export const degrees = (state) => number(state.vitals.temperature_c, " °C");
