// Text from people or from the server reaches the page only through textContent.
const form = document.querySelector("#basket");
const problem = document.querySelector("#problem");
const office = document.querySelector("#office");
const suspended = document.querySelector("#suspended");
const orders = new Map();

const euros = (cents) => (cents / 100).toLocaleString("en", { style: "currency", currency: "EUR" });
const copy = (id) => document.getElementById(id).content.firstElementChild.cloneNode(true);
const write = (parent, selector, text) => (parent.querySelector(selector).textContent = text);
const newID = () => crypto.getRandomValues(new BigUint64Array(2)).reduce((id, n) => id + n.toString(36), "");

const stepOf = {
  "storefront.order-placed": "placed",
  "fulfilment.stock-reserved": "reserved",
  "payments.payment-captured": "paid",
  "storefront.order-confirmed": "confirmed",
  "fulfilment.shipment-booked": "shipped",
};
const causes = {
  shortage: { step: "reserved", text: "Cancelled: not enough in stock. Nothing was charged." },
  declined: { step: "paid", text: "Cancelled: the card was declined. The stock goes back." },
  unpaid: { step: "paid", text: "Cancelled: the payment did not arrive in time. The stock goes back." },
};

function mark(order, step, state = "done") {
  order.card.querySelector(`[data-step="${step}"]`).className = state;
}

function log(order, text) {
  const line = document.createElement("li");
  line.textContent = `${Math.round(performance.now() - order.sent)} ms`.padStart(8) + `  ${text}`;
  order.card.querySelector(".events").append(line);
}

// An event can reach the page before the storefront has applied it, so the order has the last word.
async function refresh(id) {
  const response = await fetch(`/orders/${id}`).catch(() => null);
  if (!response?.ok) return;
  const state = await response.json();
  const order = orders.get(id);
  write(order.card, ".customer", state.customer);
  write(order.card, ".total", euros(state.cents));
  const steps = { placed: true, reserved: state.reserved, paid: state.paid, confirmed: state.status === "confirmed", shipped: state.shipment };
  for (const [step, done] of Object.entries(steps)) {
    if (done) mark(order, step);
  }
  if (state.paid) write(order.card, ".outcome", "Paid.");
  const cause = causes[state.cause];
  if (cause) mark(order, cause.step, "failed");
  if (cause || state.shipment) {
    write(order.card, ".outcome", cause?.text ?? `On its way as shipment ${state.shipment}.`);
    order.open = false;
  }
}

setInterval(() => orders.forEach((order, id) => order.open && refresh(id)), 1000);

const feed = new EventSource("/events");
feed.onopen = () => write(document, "#feed", "live");
feed.onerror = () => write(document, "#feed", "reconnecting");
feed.addEventListener("missed", () => orders.forEach((order) => order.open && log(order, "some events may be missing here")));
feed.onmessage = ({ data }) => {
  const { orderId, name } = JSON.parse(data);
  const order = orders.get(orderId);
  if (!order) return;
  log(order, name);
  if (stepOf[name]) mark(order, stepOf[name]);
  refresh(orderId);
};

// The id changes only once the server has answered for it, so that sending
// again after a lost answer cannot order twice.
let id = newID();

form.onsubmit = async (event) => {
  event.preventDefault();
  const lines = [...form.querySelectorAll(".product input")]
    .map((input) => ({ sku: input.name, quantity: Number(input.value) }))
    .filter((line) => line.quantity > 0);
  const body = JSON.stringify({ customer: form.elements.customer.value, card: form.elements.card.value, lines });
  const order = { card: copy("order"), sent: performance.now(), open: false };
  Object.assign(order.card.querySelector(".inspect"), { href: `/console/messages?q=${id}`, hidden: office.hidden });
  orders.set(id, order);
  form.querySelector("button").disabled = true;
  const response = await fetch(`/orders/${id}`, { method: "PUT", body }).catch(() => null);
  problem.textContent = response ? await response.text() : "The shop did not answer. Please try again.";
  if (response?.ok) {
    order.open = true;
    document.querySelector("#orders").prepend(order.card);
    refresh(id);
  }
  if (response?.status < 500) id = newID();
  form.querySelector("button").disabled = false;
};

// The back office shows only if the shop serves it to this browser.
async function suspension(method) {
  suspended.disabled = true;
  const response = await fetch("/suspension", { method }).catch(() => null);
  suspended.checked = response?.ok ? await response.json() : !suspended.checked;
  suspended.disabled = false;
  if (response?.ok) office.hidden = false;
}
suspended.onchange = () => suspension(suspended.checked ? "PUT" : "DELETE");
await suspension("GET");

for (const product of await (await fetch("/products")).json()) {
  const row = copy("product");
  write(row, ".name", product.name);
  write(row, ".price", euros(product.cents));
  row.querySelector("input").name = product.sku;
  document.querySelector("#products").append(row);
}
form.querySelector("button").disabled = false;
