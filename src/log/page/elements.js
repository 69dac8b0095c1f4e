// Making elements, and writing numbers. Whatever comes from a run enters the page as a text node.
"use strict";

const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const element = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);

const shape = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS(byId("blank").namespaceURI, tag), attributes, children);

const faint = (text) => element("span", { class: "faint" }, text);
const swatch = (colour) => element("span", { class: "swatch", style: `background: ${colour}` });

const whole = (value) => Math.round(value).toLocaleString("en-US");

// As 1.2k or 3e-4, with at most that many digits.
function brief(value, digits = 4) {
  const size = Math.abs(value);
  const rounded = (number) => Number(number.toPrecision(digits));
  if (size >= 1e15 || (size > 0 && size < 1e-3)) return rounded(value).toExponential();
  for (const [unit, letter] of [[1e12, "T"], [1e9, "G"], [1e6, "M"], [1e3, "k"]]) {
    if (size >= unit) return rounded(value / unit) + letter;
  }
  return String(rounded(value));
}

function showTip(event, lines) {
  const tip = byId("tip");
  tip.replaceChildren(...lines.map((line) => element("div", {}, ...line)));
  tip.hidden = false;
  const place = (at, size, room) => `${Math.max(0, at + size + 24 > room ? at - size - 12 : at + 12)}px`;
  tip.style.left = tip.style.top = "0";
  const { width, height } = tip.getBoundingClientRect();
  tip.style.left = place(event.clientX, width, innerWidth);
  tip.style.top = place(event.clientY, height, innerHeight);
}

function hideTip() {
  byId("tip").hidden = true;
}

